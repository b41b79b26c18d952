# The shared bucket is tested against SeaweedFS, an S3-compatible store with conditional writes.

prefix=$dev_cache/seaweedfs
[ -x "$prefix/bin/weed" ] && return

if have weed; then
    mkdir -p "$prefix/bin"
    ln -sf "$(command -v weed)" "$prefix/bin/weed"
elif have micromamba; then
    conda_install seaweedfs seaweedfs=4.18
else
    leave_out "fleet::privacy:: fleet::replicas:: start_up::a_real_bucket format::a_bucket" \
        "they need SeaweedFS's weed, or micromamba (https://mamba.readthedocs.io) to install it"
fi
