# The official anthropic and openai packages, and a generator of clients. They have an environment of
# their own, because SGLang holds the other one to an old openai.

prefix=$dev_cache/python-clients
requirements=$root/tests/python/client-requirements.txt
cmp -s "$requirements" "$prefix/requirements.txt" && return

# The generator needs a later Python than the other tests do.
is_recent() { "$1" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }
base=$dev_cache/python/bin/python
is_recent "$base" || fail "the tests' clients need Python 3.11 or later as python3, or micromamba"
say "installing Python packages into $prefix"
"$base" -m venv --clear "$prefix"
"$prefix/bin/python" -m pip install -q -r "$requirements"
cp "$requirements" "$prefix/requirements.txt"
