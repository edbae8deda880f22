# What the checks share. Each works on a copy of the checkout in a temporary folder, with the `python` on PATH.
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# Set `marked` to pytest's arguments for a marker. Files without it are left out: they may import what is not installed.
select_marked() {
    mapfile -t marked < <(cd "$checkout" && grep -rlw --include 'test_*.py' "pytest.mark.$1" tests | sort)
    marked+=(-m "$1")
}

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
