# transformers writes the test models and is the reference for them; openai is a real client.

prefix=$dev_cache/python
requirements=$root/tests/python/requirements.txt
cmp -s "$requirements" "$prefix/requirements.txt" && return

if [ ! -x "$prefix/bin/pip" ]; then
    if have micromamba; then
        # PyPI's torch brings gigabytes of CUDA with it; conda-forge has one for the CPU.
        conda_install python python=3.11 pip uv 'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*'
    else
        python3 -c 'import ensurepip' 2>/dev/null || system_install python3-venv python3 python
        python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
            fail "the tests need Python 3.10 or later as python3, or micromamba"
        python3 -m venv "$prefix"
    fi
fi
say "installing Python packages into $prefix"
"$prefix/bin/python" -m pip install -q torch==2.13.0 -r "$requirements"
cp "$requirements" "$prefix/requirements.txt"
