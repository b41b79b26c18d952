# Pod snapshots are tested under real CRIU. Version 3 cannot start on recent kernels, so where the
# system has no version 4, Debian 13's is unpacked beside it and run with its own libraries.

if [ "$(id -u)" != 0 ]; then
    leave_out pod::criu:: "CRIU needs root"
    return
fi

prefix=$dev_cache/criu
"$prefix/criu" --version >/dev/null 2>&1 && return
rm -rf "$prefix"
mkdir -p "$prefix"

if have criu && criu --version | grep -q '^Version: [4-9]'; then
    ln -s "$(command -v criu)" "$prefix/criu"
    return
fi
if ! grep -qx 'ID=debian' /etc/os-release; then
    system_install criu criu criu
    ln -s "$(PATH=$PATH:/usr/sbin command -v criu)" "$prefix/criu"
    return
fi

say "unpacking CRIU into $prefix"
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$state/lists/partial" "$state/archives/partial"
touch "$state/status"
# The mirror that this system takes its own release from.
codename=$(source /etc/os-release && echo "$VERSION_CODENAME")
mirror=$(apt-get update --print-uris | sed -n "s|^'\(.*\)/dists/$codename/InRelease'.*|\1|p" | sed -n 1p)
[ -n "$mirror" ] || fail "apt names no Debian mirror; install CRIU 4 or later, then run this again"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$state/sources.list"
private_apt() {
    apt-get -qq -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state" \
        -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=- \
        -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" "$@" >&2
}
private_apt update
private_apt install --download-only --no-install-recommends -y criu
for package in "$state"/archives/*.deb; do
    dpkg-deb -x "$package" "$prefix/root"
done

loader=$(echo "$prefix"/root/usr/lib/*-linux-gnu/ld-linux*.so.[0-9])
printf '#!/usr/bin/env bash\nexec %q --library-path %q %q "$@"\n' \
    "$loader" "$(dirname "$loader")" "$prefix/root/usr/sbin/criu" >"$prefix/criu"
chmod +x "$prefix/criu"
