# Pod snapshots are tested under real CRIU. Before version 4.2 it cannot capture a TCP socket on
# Linux 6.16, and SGLang has some. So Debian 14's is unpacked, and run with its own libraries.

if [ "$(id -u)" != 0 ]; then
    leave_out pod::criu:: "CRIU needs root"
    leave_out sglang::real:: "CRIU needs root"
    return
fi

prefix=$dev_cache/criu
is_recent() { [[ $("$1" --version 2>/dev/null) =~ Version:\ (4\.[2-9]|[5-9]) ]]; }
is_recent "$prefix/criu" && return
rm -rf "$prefix"
mkdir -p "$prefix"

if is_recent criu; then
    ln -s "$(command -v criu)" "$prefix/criu"
    return
fi
if ! grep -qx 'ID=debian' /etc/os-release; then
    PATH=$PATH:/usr/sbin have criu || system_install criu criu criu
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
[ -n "$mirror" ] || fail "apt names no Debian mirror; install CRIU 4.2 or later, then run this again"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror forky main" >"$state/sources.list"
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
