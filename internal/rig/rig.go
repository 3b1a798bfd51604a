// Package rig lets this module's own test tools put a host on another file
// system, without a public option for it.
package rig

import (
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/transport"
)

// A Transport gives a host its file system as well. The host then takes no lock
// on its directory.
type Transport struct {
	transport.Transport
	FS vfs.FS
}
