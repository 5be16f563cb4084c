"""The base class of all estimators: threads, an atomic `fit`, and the saved state."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import AutoRequestMixin

from fastml._core.migrations import FORMAT_VERSION, check_format_version, migrate_state
from fastml._core.parameters import check_n_jobs
from fastml._core.serialization import deserialize_value, serialize_csr
from fastml._core.threads import Executor


class Estimator(AutoRequestMixin, BaseEstimator):
    # Attributes that are not saved, because they depend on the processor or can be derived from the others.
    _transient_attributes: ClassVar[tuple[str, ...]] = ()
    n_jobs: int | None
    verbose: bool | int

    def _make_executor(self) -> Executor:
        """Return the executor for one public call."""
        return Executor(check_n_jobs(self.n_jobs))

    def _show_progress(self, executor: Executor, total: int, unit: str) -> AbstractContextManager[None]:
        """Return a context that displays the progress of `executor` if `verbose` is set."""
        return executor.show_progress(total, unit) if self.verbose else nullcontext()

    @contextmanager
    def _rollback_on_error(self) -> Iterator[None]:
        """Restore the estimator's attributes if the block raises or is interrupted."""
        previous_attributes = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = previous_attributes
            raise

    def _validate_state(self) -> None:
        """Raise unless the loaded arrays have the shapes, dtypes and ranges that the kernels assume."""

    def _rebuild_transient_state(self) -> None:
        """Compute the attributes in `_transient_attributes` from the saved ones."""

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: serialize_csr(value) for name, value in vars(self).items() if name not in self._transient_attributes
        }
        return {**state, "_format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = check_format_version(state.pop("_format_version", None))
        try:
            state = {name: deserialize_value(value) for name, value in state.items()}
            self.__dict__.update(migrate_state(type(self), state, version))
            is_fitted = any(name.endswith("_") for name in state)
            if is_fitted:
                self.get_params(deep=False)  # Raises AttributeError if a parameter is missing.
                self._validate_state()
                self._rebuild_transient_state()
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            self.__dict__.clear()
            raise ValueError(f"The saved {type(self).__name__} is corrupted: {error}") from error
