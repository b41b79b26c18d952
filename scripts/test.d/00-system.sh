# The tests list processes, run the README's curl examples, and mount a small disk to fill.

have pgrep && have curl || system_install "procps curl" "procps-ng curl" "procps-ng curl"
[ "$(id -u)" = 0 ] || leave_out snapshots::full_disk:: "mounting a disk needs root"
