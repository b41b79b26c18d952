# A real SGLang, for the CPU, in the environment of 10-python.sh. A bump here retests our fronting.

version=1.0.1

prefix=$dev_cache/python
requirements=$root/tests/python/sglang-requirements.txt
wanted=$(echo "$version" && cat "$root/tests/python/requirements.txt" "$requirements")
[ "$wanted" = "$(cat "$prefix/sglang.txt" 2>/dev/null)" ] && return

say "installing SGLang $version into $prefix"
install() { "$prefix/bin/python" -m pip install -q --no-warn-conflicts "$@"; }
install torch==2.13.0 torchvision==0.28.0 -r "$root/tests/python/requirements.txt" -r "$requirements"
install --no-deps "sglang==$version"
echo "$wanted" >"$prefix/sglang.txt"
