# Shared by the scripts in this folder. Each function does nothing where nothing is missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
dev_cache=${XDG_CACHE_HOME:-$HOME/.cache}/snapserve-dev

have() { command -v "$1" >/dev/null; }
say() { printf 'snapserve: %s\n' "$*" >&2; }
fail() { say "$@"; exit 1; }

# system_install APT DNF PACMAN: installs packages where we may, and else says how to.
# Each argument lists the names that that package manager knows them by.
system_install() {
    local line
    if have apt-get; then
        line="apt-get update -q && DEBIAN_FRONTEND=noninteractive apt-get install -qy $1"
    elif have dnf; then
        line="dnf install -y $2"
    elif have pacman; then
        line="pacman -S --needed --noconfirm $3"
    else
        fail "install these packages (the names are Debian's), then run this again: $1"
    fi
    say "missing: $1"
    if [ "$(id -u)" = 0 ]; then
        sh -c "$line" >&2 && return
    elif have sudo && sudo -n true 2>/dev/null; then
        sudo sh -c "$line" >&2 && return
    fi
    fail "run this, then try again: sudo sh -c '$line'"
}

# conda_install NAME PACKAGE...: conda-forge packages into $dev_cache/NAME.
conda_install() {
    local prefix=$dev_cache/$1
    shift
    say "installing $* into $prefix"
    micromamba create -qy -p "$prefix" --override-channels -c conda-forge "$@" >&2
}

have_libclang() {
    local dir
    for dir in "${LIBCLANG_PATH:-/usr/lib}" /usr/lib64 /usr/local/lib /usr/lib/*-linux-gnu \
        /usr/lib/llvm*/lib; do
        if compgen -G "$dir/libclang.so*" || compgen -G "$dir/libclang-[0-9]*.so*"; then
            return
        fi >/dev/null
    done
    [ -f "${LIBCLANG_PATH:-}" ]
}

ensure_build_tools() {
    have cargo || fail "install Rust from https://rustup.rs, then run this again"
    local apt="" dnf="" pacman=""
    have cmake || { apt+=" cmake" dnf+=" cmake" pacman+=" cmake"; }
    have make || { apt+=" make" dnf+=" make" pacman+=" make"; }
    have "${CXX:-c++}" || { apt+=" g++" dnf+=" gcc-c++" pacman+=" gcc"; }
    have_libclang || { apt+=" libclang-dev" dnf+=" clang-devel" pacman+=" clang"; }
    [ -z "$apt" ] || system_install "${apt# }" "${dnf# }" "${pacman# }"
}

# Debian 12's shader compiler knows no matrix instructions, so conda-forge's comes first.
ensure_vulkan_tools() {
    if ! have micromamba; then
        have glslc && [ -d /usr/include/vulkan ] && [ -d /usr/include/spirv ] ||
            system_install "glslc libvulkan-dev spirv-headers" \
                "glslc vulkan-loader-devel spirv-headers-devel" "shaderc vulkan-devel spirv-headers"
        return
    fi
    export VULKAN_SDK=$dev_cache/vulkan
    # The newest glslang writes shaders that the optimiser beside it refuses.
    [ -x "$VULKAN_SDK/bin/glslc" ] || conda_install vulkan glslang=16.2.0 shaderc=2026.2 \
        spirv-headers libvulkan-headers libvulkan-loader
}

# The pinned llama.cpp: a bundle's own copy, or else the one that Cargo builds.
engine_source() {
    if [ -d "$root/engine" ]; then
        echo "$root/engine"
        return
    fi
    have cargo || fail "install Rust from https://rustup.rs, then run this again"
    local manifest
    manifest=$(cargo metadata --locked --format-version 1 --manifest-path "$root/Cargo.toml" \
        --filter-platform host-tuple | grep -o '[^"]*/llama-cpp-sys-2-[^/"]*/Cargo.toml')
    echo "${manifest%/*}/llama.cpp"
}

# listening_url LOG PID [SECONDS]: the address that a starting server logs.
listening_url() {
    local line deadline=$((SECONDS + ${3:-600}))
    until line=$(grep -sm1 -o 'listening on http://[0-9.:]*' "$1"); do
        kill -0 "$2" 2>/dev/null && ((SECONDS < deadline)) || fail "the server did not start"
        sleep 1
    done
    echo "${line##* }"
}

# serves BINARY MODEL: with a store and converted models of its own, it passes the probe, is
# optimised, has the engine's AVX2 code where the CPU can run that, and stops cleanly.
serves() (
    folder=$(mktemp -d)
    "$1" serve --model-path "$2" --port 0 --threads 1 \
        --snapshot-dir "$folder/store" --model-cache-dir "$folder/models" >"$folder/log" 2>&1 &
    trap '[ $? = 0 ] || { cat "$folder/log" >&2; kill $! || true; }; rm -rf "$folder"' EXIT
    url=$(listening_url "$folder/log" $!)
    "$1" probe --url "$url"
    info=$(curl -fsS --noproxy '*' "$url/server_info")
    [[ $info != *"an unoptimised build"* ]] || fail "this build is not optimised"
    uses_this_cpu "$info" avx2
    kill $!
    wait $! || fail "the server did not stop cleanly"
    say "$1 passed"
)

# uses_this_cpu SERVER_INFO FEATURE...
uses_this_cpu() {
    local feature
    for feature in "${@:2}"; do
        ! grep -qw "$feature" /proc/cpuinfo || [[ $1 == *"\"$feature\""* ]] ||
            fail "the engine does not use this CPU's $feature"
    done
}

# ensure_python_packages NAME REQUIREMENTS: in a virtual environment at $dev_cache/NAME.
ensure_python_packages() {
    local prefix=$dev_cache/$1
    cmp -s "$2" "$prefix/requirements.txt" && return
    python3 -c 'import ensurepip' 2>/dev/null || system_install python3-venv python3 python
    say "installing Python packages into $prefix"
    python3 -m venv "$prefix"
    "$prefix/bin/python" -m pip install -q -r "$2"
    cp "$2" "$prefix/requirements.txt"
}

# prepare_bench ARGUMENT...: sets up $bench_python for the code in bench/, and builds snapserve
# unless the arguments name a binary.
prepare_bench() {
    ensure_python_packages bench-python "$root/bench/requirements.txt"
    bench_python=$dev_cache/bench-python/bin/python
    export PYTHONPATH=$root
    case " $* " in
    *" --snapserve"* | *" --help "*) ;;
    *)
        ensure_build_tools
        (cd "$root" && cargo build --release --locked)
        ;;
    esac
}

ensure_node_packages() {
    have node && have npm || system_install "nodejs npm" "nodejs npm" "nodejs npm"
    cmp -s "$root/package-lock.json" "$root/node_modules/installed.json" && return
    say "installing Node packages into $root/node_modules"
    (cd "$root" && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error >&2)
    cp "$root/package-lock.json" "$root/node_modules/installed.json"
}

ensure_browser() {
    PATH=$PATH:/usr/sbin have ip || system_install iproute2 iproute iproute2
    have chromium || system_install "--no-install-recommends chromium" chromium chromium
}
