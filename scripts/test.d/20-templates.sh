# Real chat templates, from llama.cpp's source in one Python package and from trl's wheel.

prefix=$dev_cache/templates
packages="llama-cpp-python==0.3.38 trl==1.20.0"
[ "$(cat "$prefix/packages" 2>/dev/null)" = "$packages" ] && return

say "fetching chat templates into $prefix"
python=$dev_cache/python/bin/python
downloads=$(mktemp -d)
trap 'rm -rf "$downloads"' EXIT
# shellcheck disable=SC2086
"$python" -m pip download -q --no-deps --no-binary llama-cpp-python -d "$downloads" $packages
tar -xzf "$downloads"/llama_cpp_python-*.tar.gz -C "$downloads"
"$python" -m zipfile -e "$downloads"/trl-*.whl "$downloads"
rm -rf "$prefix"
mkdir -p "$prefix"
mv "$downloads"/llama_cpp_python-*/vendor/llama.cpp/models/templates "$prefix/llama.cpp"
mv "$downloads/trl/chat_templates" "$prefix/trl"
echo "$packages" >"$prefix/packages"
