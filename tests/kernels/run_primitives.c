/* Runs the vector primitives without Python, so that qemu can test those of another architecture.
 *
 * Usage: run_primitives INSTRUCTION_SET NORM N_DIMS THRESHOLD
 *
 * Reads N_QUERIES + N_ROWS rows of float64 from standard input. Prints one line per result: a name, then its values. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "simd/simd.h"

enum { N_QUERIES = 7, N_ROWS = MAX_PANEL_ROWS, MAX_DIMS = 256, MAX_WORDS = 2 * MAX_DIMS };

typedef enum { FILTER_CANDIDATES, COMPUTE_DISTANCES } TileOperation;

static double queries[N_QUERIES][MAX_DIMS];
static double rows[N_ROWS][MAX_DIMS];
static double origin[MAX_DIMS];
static double results[N_QUERIES][N_ROWS];
static AffineTransform transform = {.center = origin, .scale = 1, .error_factor = 1.001};

static void print_values(const char *name, const double *values, int n_values) {
    printf("%s", name);
    for (int i = 0; i < n_values; i++)
        printf(" %.17g", values[i]);
    printf("\n");
}

/* Encode `rows` for `kernel`, and interleave them into `panels`. */
static void pack_panels(const TileKernel *kernel, int row_words, int word_bytes, float *scratch, char *panels) {
    static char encoded_row[MAX_WORDS * sizeof(double)];
    const int panel_rows = kernel->panel_rows;
    for (int r = 0; r < N_ROWS; r++) {
        kernel->encode(&transform, rows[r], 0, scratch, encoded_row);
        for (int word = 0; word < row_words; word++) {
            const int index = (r / panel_rows * row_words + word) * panel_rows + r % panel_rows;
            memcpy(panels + index * word_bytes, encoded_row + word * word_bytes, word_bytes);
        }
    }
}

/* Print, for each pair, whether it passes `threshold` (FILTER_CANDIDATES) or its sum (COMPUTE_DISTANCES).
 * Prints nothing if `kernel` does not implement `operation`. */
static void run_tile_kernel(const char *name, const TileKernel *kernel, int word_bytes, TileOperation operation,
                            double threshold) {
    static char panels[N_ROWS * MAX_WORDS * sizeof(double)];
    static char encoded_queries[2 * N_QUERIES * MAX_WORDS * sizeof(double)];
    static float scratch[MAX_WORDS];
    static float results32[N_QUERIES][N_ROWS];
    const int is_filter = operation == FILTER_CANDIDATES;
    const int is_float32 = word_bytes == sizeof(float);
    if (is_filter ? !kernel->filter_candidates : !kernel->compute_distances)
        return;
    const int row_words = kernel->header_words + (transform.n_dims + kernel->dims_per_word - 1) / kernel->dims_per_word;
    const int row_bytes = row_words * word_bytes;
    const int panel_rows = kernel->panel_rows;
    pack_panels(kernel, row_words, word_bytes, scratch, panels);
    for (int q = 0; q < N_QUERIES; q++)
        kernel->encode(&transform, queries[q], 1, scratch, encoded_queries + q * row_bytes);
    memset(results, 0, sizeof results);
    for (int start = 0; start < N_QUERIES; start += kernel->tile_queries) {
        TileContext context = {
            .queries = encoded_queries + start * row_bytes,
            .panels = panels,
            .row_words = row_words,
            .query_stride = row_words,
            .n_panels = N_ROWS / panel_rows,
            .n_queries = N_QUERIES - start < kernel->tile_queries ? N_QUERIES - start : kernel->tile_queries,
            .norm = transform.norm,
        };
        const TileOutput output = {
            .values = is_float32 ? (void *)results32[start] : results[start],
            .stride = N_ROWS,
            .n_rows = N_ROWS,
            .divisor = 1,
        };
        for (int q = 0; q < context.n_queries; q++) {
            const char *error = encoded_queries + (start + q) * row_bytes;
            context.thresholds[q] = threshold + (is_float32 ? *(const float *)error : *(const double *)error);
        }
        for (ptrdiff_t panel_index = 0; panel_index < context.n_panels; panel_index++) {
            if (!is_filter) {
                panel_index = kernel->compute_distances(&context, panel_index, &output);
                continue;
            }
            panel_index = kernel->filter_candidates(&context, panel_index);
            if (panel_index == context.n_panels)
                break;
            for (int q = 0; q < context.n_queries; q++) {
                for (int r = 0; r < panel_rows; r++)
                    results[start + q][panel_index * panel_rows + r] =
                        (context.query_mask >> q) & (context.row_masks[q] >> r) & 1;
            }
        }
    }
    if (!is_filter && is_float32) {
        for (int q = 0; q < N_QUERIES; q++) {
            for (int r = 0; r < N_ROWS; r++)
                results[q][r] = results32[q][r];
        }
    }
    print_values(name, results[0], N_QUERIES * N_ROWS);
}

/* Print the exact sum of each pair, computed pair by pair and then from exact panels. */
static void run_exact_sums(const KernelTable *simd) {
    static double panels[N_ROWS * MAX_DIMS];
    const int n_dims = transform.n_dims;
    for (int q = 0; q < N_QUERIES; q++) {
        for (int r = 0; r < N_ROWS; r++)
            results[q][r] = simd->compute_exact_sum(transform.norm, queries[q], rows[r], n_dims);
    }
    print_values("exact_pairs", results[0], N_QUERIES * N_ROWS);
    memset(results, 0, sizeof results);
    for (int r = 0; r < N_ROWS; r++) {
        for (int j = 0; j < n_dims; j++)
            panels[(r / EXACT_PANEL_ROWS * n_dims + j) * EXACT_PANEL_ROWS + r % EXACT_PANEL_ROWS] = rows[r][j];
    }
    for (int q = 0; q < N_QUERIES; q++)
        simd->compute_exact_sums(transform.norm, queries[q], panels, n_dims, N_ROWS, results[q]);
    print_values("exact_panels", results[0], N_QUERIES * N_ROWS);
}

/* Print the indices of a superset of the 5 smallest `results`. Omitting the last 3 leaves a partial vector. */
static void run_selection(const KernelTable *simd) {
    int32_t indices[N_QUERIES * N_ROWS];
    const int n_scores = N_QUERIES * N_ROWS - 3;
    const double threshold = simd->bound_kth_smallest64(results[0], n_scores, 5);
    const int n_selected = simd->select_indices_le64(results[0], n_scores, threshold, indices);
    for (int i = 0; i < n_selected; i++)
        results[i / N_ROWS][i % N_ROWS] = indices[i];
    print_values("selected_indices", results[0], n_selected);
}

/* Print rows[2] + 2 * rows[0] + 4 * rows[5]. */
static void run_sparse_gemv(const KernelTable *simd) {
    const int32_t row_indices[] = {2, 0, 5};
    const double weights[] = {1, 2, 4};
    simd->sparse_gemv(rows[0], MAX_DIMS, row_indices, weights, 3, transform.n_dims, results[0]);
    print_values("sparse_gemv", results[0], transform.n_dims);
}

/* Print the index of the row nearest to each query, in both precisions, then the sum from each float32 query to
 * rows[0]. */
static void run_nearest_centers(const KernelTable *simd) {
    static double centers64[N_ROWS * MAX_DIMS];
    static float centers32[N_ROWS * MAX_DIMS];
    static float queries32[N_QUERIES][MAX_DIMS];
    static double sums[INTERLEAVED_ROWS * N_ROWS];
    const int n_dims = transform.n_dims;
    const int lanes64 = simd->lanes64;
    const int lanes32 = 2 * lanes64;
    for (int r = 0; r < N_ROWS; r++) {
        for (int j = 0; j < n_dims; j++) {
            centers64[(r / lanes64 * n_dims + j) * lanes64 + r % lanes64] = rows[r][j];
            centers32[(r / lanes32 * n_dims + j) * lanes32 + r % lanes32] = rows[r][j];
            queries32[r % N_QUERIES][j] = queries[r % N_QUERIES][j];
        }
    }
    for (int is_float32 = 1; is_float32 >= 0; is_float32--) {
        const int n_blocks = N_ROWS / (is_float32 ? lanes32 : lanes64);
        const int column_stride = is_float32 ? sizeof(float) : sizeof(double);
        const PackedCenters centers = {is_float32 ? (void *)centers32 : centers64, n_blocks, n_dims, 1, 0};
        const NearestCenterKernel kernel = is_float32 ? simd->find_nearest_centers32 : simd->find_nearest_centers64;
        const char *query_rows[INTERLEAVED_ROWS];
        uint32_t candidate_masks[INTERLEAVED_ROWS * N_ROWS];
        int32_t labels[INTERLEAVED_ROWS];
        for (int q = 0; q < INTERLEAVED_ROWS; q++)
            query_rows[q] = is_float32 ? (char *)queries32[q % N_QUERIES] : (char *)queries[q % N_QUERIES];
        kernel(&centers, query_rows, column_stride, sums, candidate_masks, labels);
        for (int q = 0; q < N_QUERIES; q++)
            results[0][q] = labels[q];
        print_values(is_float32 ? "labels32" : "labels64", results[0], N_QUERIES);
    }
    for (int q = 0; q < N_QUERIES; q++)
        results[0][q] = simd->compute_squared_l2_float32(queries32[q], rows[0], n_dims);
    print_values("exact_float32", results[0], N_QUERIES);
}

/* Print the norms from each query to all rows, and to unit boxes centered on the first TREE_FANOUT rows. */
static void run_tree_kernels(const KernelTable *simd) {
    static double columns[MAX_DIMS + 1][N_ROWS];
    static double block[2 * MAX_DIMS + 1][TREE_FANOUT];
    static double bounds[N_QUERIES][TREE_FANOUT];
    const int n_dims = transform.n_dims;
    for (int j = 0; j < n_dims; j++) {
        for (int r = 0; r < N_ROWS; r++)
            columns[j][r] = rows[r][j];
        for (int r = 0; r < TREE_FANOUT; r++) {
            block[2 * j + 1][r] = rows[r][j] - 0.5;
            block[2 * j + 2][r] = rows[r][j] + 0.5;
        }
    }
    for (int q = 0; q < N_QUERIES; q++) {
        simd->compute_leaf_norms(transform.norm, queries[q], columns[0], N_ROWS, n_dims, N_ROWS, 1e9, results[q]);
        simd->compute_node_bounds(transform.norm, queries[q], block[0], n_dims, 1, bounds[q]);
    }
    print_values("point_norms", results[0], N_QUERIES * N_ROWS);
    print_values("box_norms", bounds[0], N_QUERIES * TREE_FANOUT);
}

/* Return the table of the supported instruction set `name`, or NULL. */
static const KernelTable *find_kernel_table(const char *name) {
    for (int i = 0;; i++) {
        const KernelTable *table = fastml_simd_table(i);
        if (!table || strcmp(table->name, name) == 0)
            return table;
    }
}

int main(int argc, char **argv) {
    const KernelTable *simd = find_kernel_table(argv[1]);
    if (!simd)
        return EXIT_FAILURE;
    transform.norm = atoi(argv[2]);
    transform.n_dims = atoi(argv[3]);
    const double threshold = atof(argv[4]);
    for (int i = 0; i < N_QUERIES + N_ROWS; i++) {
        double *row = i < N_QUERIES ? queries[i] : rows[i - N_QUERIES];
        if (!fread(row, sizeof(double) * transform.n_dims, 1, stdin))
            return EXIT_FAILURE;
    }

    run_exact_sums(simd);
    run_selection(simd);  /* Selects among the exact sums. */
    run_sparse_gemv(simd);
    run_tile_kernel("filter_float32", &simd->float32, sizeof(float), FILTER_CANDIDATES, threshold);
    run_tile_kernel("distances_float32", &simd->float32, sizeof(float), COMPUTE_DISTANCES, 0);
    run_tile_kernel("distances_float64", &simd->float64, sizeof(double), COMPUTE_DISTANCES, 0);
    if (transform.norm == NORM_L2) {
        run_nearest_centers(simd);
        run_tile_kernel("filter_int8", &simd->int8, sizeof(float), FILTER_CANDIDATES, threshold);
        run_tile_kernel("distances_dot32", &simd->dots32, sizeof(float), COMPUTE_DISTANCES, 0);
        run_tile_kernel("distances_dot64", &simd->dots64, sizeof(double), COMPUTE_DISTANCES, 0);
    }
    run_tree_kernels(simd);
    return EXIT_SUCCESS;
}
