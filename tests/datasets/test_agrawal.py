import numpy as np
import pytest

from fastml.datasets import make_agrawal


def evaluate_reference_functions(salary, commission, age, elevel, car, zipcode, hvalue, hyears, loan):
    """Return the conditions of the ten classification functions for one applicant."""
    age_group = int(age >= 40) + int(age >= 60)
    income = salary + commission
    min_salary, max_salary = [(50, 100), (75, 125), (25, 75)][age_group]
    salary_in_range = min_salary <= salary <= max_salary
    education_in_range = elevel in [(0, 1), (1, 2, 3), (2, 3, 4)][age_group]
    min_educated_salary = [25, 50, 50][age_group]
    min_loan = ([100, 200, 300] if salary_in_range else [200, 300, 100])[age_group]
    return [
        age_group != 1,
        salary_in_range,
        education_in_range,
        min_educated_salary <= salary <= min_educated_salary + 50 if education_in_range else salary_in_range,
        min_loan <= loan <= min_loan + 200,
        min_salary <= income <= max_salary,
        2 * income / 3 - loan / 5 > 20,
        2 * income / 3 - 5 * elevel > 20,
        2 * income / 3 - 5 * elevel - loan / 5 > 10,
        2 * income / 3 - 5 * elevel + hvalue * max(hyears - 20, 0) / 50 > 10,
    ]


@pytest.mark.parametrize("function", range(1, 11))
def test_labels_match_reference_function_without_perturbation(function):
    X, y = make_agrawal(2000, function, 0, random_state=0)
    assert y.tolist() == [int(not evaluate_reference_functions(*row)[function - 1]) for row in X]


def test_perturbation_preserves_labels_categories_and_ranges():
    X_unperturbed, y_unperturbed = make_agrawal(5000, perturbation=0, random_state=0)
    X, y = make_agrawal(5000, perturbation=0.1, random_state=0)
    assert (y == y_unperturbed).all()
    assert (np.abs(X - X_unperturbed).max(axis=0) <= [13, 6.5, 6, 0, 0, 0, 90, 3, 50]).all()
    assert ((X[:, 1] == 0) == (X_unperturbed[:, 0] >= 75)).all()
    assert (X[:, [2, 7]] % 1 == 0).all()
    assert (X[:, 0].min(), X[:, 0].max()) == (20, 150)
