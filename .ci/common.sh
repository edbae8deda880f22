# What the checks share. Each works on a copy of the checkout in a temporary folder, with the `python` on PATH.
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# Every compiled module, and the edges of vectors, tiles and stride phases, in few enough cases for an emulator.
KERNEL_TESTS=(
    tests/conv/test_conv_known_cases.py tests/conv/test_conv_values.py tests/pool/test_pool_known_cases.py
    tests/pool/test_pool_values.py tests/filters/test_promises.py tests/nn/test_nn_layers.py tests/graph/test_network.py
    -k "known_cases or sizes_around or every_stride_phase or let_nan_through or among_nan or other_libraries \
        or test_filter2d or test_batch_norm or infinite_logits or test_curves or passes_of_many_tasks"
)

# Copy the files that git tracks or would track, as they are now, to ./source.
copy_source() {
    mkdir source
    git -C "$checkout" ls-files -z --cached --others --exclude-standard |
        tar -C "$checkout" --null --ignore-failed-read -T - -cf - | tar -C source -xf -
}

# Build with the switches in the environment, and go to a folder of tests where that build is the one imported.
build_copy() {
    copy_source
    python -m pip install --quiet --no-deps --no-cache-dir --target site ./source
    rm -r source/fastconv source/*.egg-info
    export PYTHONPATH=$scratch/site
    cd source
}

# Install a requirement into a fresh environment, and run the main job there.
install_and_run() {
    python -m venv --clear fresh
    fresh/bin/python -m pip install --quiet --no-cache-dir "$1"
    fresh/bin/python -P "$checkout/.ci/main_job.py"
    fresh/bin/fastconv info
}
