# These shell functions find a Python and install Spillway into an environment of its own. The
# caller sets `checkout` to the top of the repository, and `wheels` to a folder that need not exist.

# Services and zeekctl may run as other users than the one who installs.
umask 022

# Print a message and exit. zkg sends its build step's output to a file, so the terminal gets a copy.
fail() {
    printf '%s\n' "$@" >&2
    [ -t 2 ] || (printf '%s\n' "$@" >/dev/tty) 2>/dev/null || :
    exit 1
}

# Print the interpreters to try, best first.
candidates() {
    if [ -n "${SPILLWAY_PYTHON:-}" ]; then
        echo "$SPILLWAY_PYTHON"
        return
    fi
    # Zeek's Broker bindings load only in the Python that they were built for, which is zeekctl's.
    sed -n '1s/^#! *\(.*env \)\{0,1\}//p' "$(command -v zeekctl || echo /dev/null)"
    echo "$PATH" | tr : '\n' | while read -r folder; do
        for each in "$folder"/python3 "$folder"/python3.[1-9][0-9]; do
            [ ! -x "$each" ] || echo "$each"
        done
    done
}

# Print "public" if other users can run this interpreter, and "private" if not. Fail if it is
# unsuitable.
examine() {
    "$1" - "$(cat "$wheels/python-version" 2>/dev/null)" 2>/dev/null <<'END'
import ensurepip, pathlib, sys
if sys.version_info < (3, 11) or sys.argv[1] not in ("", "%d.%d" % sys.version_info[:2]):
    sys.exit(1)
program = pathlib.Path(sys.executable).resolve()
print("public" if all(each.stat().st_mode & 1 for each in [program, *program.parents]) else "private")
END
}

# Set `python` to an interpreter of version 3.11 or later that has venv. One that other users cannot
# run, as in root's home, is the last choice.
find_python() {
    private=
    while read -r python; do
        case $(examine "$python") in
        public) return ;;
        private) private=${private:-$python} ;;
        esac
    done <<END
$(candidates)
END
    python=$private
    if [ -n "$python" ]; then
        echo "Warning: other users cannot run $python, so services that use it will not start." >&2
    elif [ -f "$wheels/python-version" ]; then
        fail "The libraries in $wheels are for Python $(cat "$wheels/python-version"), and that was not found with its venv module." \
            "Install it, or run packaging/download-wheels again with this host's version in SPILLWAY_PYTHON."
    else
        fail "Spillway needs Python 3.11 or later with its venv module, and found none in ${SPILLWAY_PYTHON:-PATH}." \
            "Install one beside the default Python, which can stay as it is:" \
            "  Debian 12, Ubuntu 24.04 and later:  apt-get install python3-venv" \
            "  Ubuntu 22.04:                       apt-get install python3.11-venv" \
            "  RHEL, Rocky and Alma 8 and 9:       dnf install python3.11" \
            "  Elsewhere:                          micromamba create -p /opt/python -c conda-forge python=3.12" \
            "If it is not on PATH, name it, as in SPILLWAY_PYTHON=/opt/python/bin/python3."
    fi
}

# Make `scratch`, a temporary folder that has a pip.
make_scratch() {
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    "$python" -m venv "$scratch/pip"
}

# Run `pip wheel` into $scratch/wheels. It takes libraries from $wheels if that exists, else from the index.
gather() {
    [ ! -d "$wheels" ] || set -- --no-index --find-links "$wheels" "$@"
    "$scratch/pip/bin/python" -m pip wheel --quiet --disable-pip-version-check --wheel-dir "$scratch/wheels" "$@" && return
    [ ! -d "$wheels" ] || fail "$wheels lacks a library for this version of Spillway or this processor." \
        "Run packaging/download-wheels again, on a host like this one. Nothing was changed."
    fail "pip could not get Spillway's libraries. Nothing was changed. If this host has no package index," \
        "run \`sh packaging/download-wheels\` in a checkout on one that has, and install from a copy of that checkout."
}

# Replace the environment in the folder $1 with one that has the wheels from $scratch/wheels.
install_gathered() {
    "$python" -m venv --clear "$1"
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check --no-index --no-deps "$scratch"/wheels/*.whl
    # The folder may remain from an install under a stricter umask.
    chmod a+rx "$1"
}
