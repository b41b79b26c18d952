# The shared bucket is tested against SeaweedFS, an S3-compatible store with conditional writes.

prefix=$dev_cache/seaweedfs
[ -x "$prefix/bin/weed" ] && return

if have weed; then
    mkdir -p "$prefix/bin"
    ln -sf "$(command -v weed)" "$prefix/bin/weed"
else
    conda_install seaweedfs seaweedfs=4.18
fi
