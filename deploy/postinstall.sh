#!/bin/sh
# The Debian and RPM packages run this. Without it, Debian 12 would make the unit's user only at a later boot.
set -e
if command -v systemd-sysusers >/dev/null; then
	systemd-sysusers raft-host.conf
fi
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload
fi
