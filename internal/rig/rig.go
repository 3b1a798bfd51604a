// Package rig lets this module's own test tools put a host on another file
// system, without a public option for it.
package rig

import (
	"github.com/rafthost/raft-host/internal/vfs"
	"github.com/rafthost/raft-host/transport"
)

// Transport, given as a host's transport, also gives it its file system. The
// host then takes no lock on its directory.
type Transport struct {
	transport.Transport
	FS vfs.FS
}
