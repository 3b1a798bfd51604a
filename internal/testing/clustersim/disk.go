package clustersim

import (
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/pebbledb"
)

// A disk holds all of a host's files: its identity, log, snapshots, map of shards
// and store. One power cut therefore hits them all at the same instant.
type disk struct {
	*memfs.FS
	memTableBytes int64
	low, full     atomic.Bool
}

// Space implements vfs.SpaceReporter.
func (d *disk) Space() (free, size int64) {
	if size = 1 << 30; d.low.Load() {
		return 0, size
	}
	return size, size
}

// ConfigurePebble puts the store on the disk, with sizes so small that a short run
// has flushes and compactions.
func (d *disk) ConfigurePebble(o *pebble.Options) {
	o.MemTableSize, o.CacheSize, o.L0CompactionThreshold = uint64(d.memTableBytes), 1<<20, 4
	pebbledb.Mount(o, d.FS)
}

// diskFaults are those that await a process's next operations on its disk.
type diskFaults struct {
	// cutAfter counts down the changes until the power fails, and failAfter the syncs
	// until one does.
	cutAfter, failAfter atomic.Int64
	// failed is set once an operation may have failed, which excuses the host's errors.
	failed atomic.Bool
}

// beforeDiskOp is the disk's hook while the process runs. It cannot make the disk
// slow: the log and the store sync under mutexes, which would stop the bubble's clock.
func (p *process) beforeDiskOp(op memfs.Op) error {
	if op.Kind == memfs.OpSync && strings.Contains(op.Name, "cluster.names") {
		p.pass(namesStoring)
	}
	switch op.Kind {
	case memfs.OpRename:
		if strings.Contains(op.Name, "cluster.map") {
			p.pass(mapStoring)
		}
		fallthrough
	case memfs.OpCreate, memfs.OpRemove, memfs.OpWrite, memfs.OpSync, memfs.OpSyncDir:
		if p.faults.cutAfter.Add(-1) == 0 {
			p.w.logf("%s: the power fails before %s of %s", p.name, op.Kind, op.Name)
			p.stop(powerCut)
		}
	default:
	}
	switch {
	case p.dead.Load():
		return memfs.ErrPowerCut
	case op.Kind == memfs.OpSync && p.faults.failAfter.Add(-1) == 0:
		p.faults.failed.Store(true)
		p.w.logf("%s: the sync of %s fails", p.name, op.Name)
		return syscall.EIO
	}
	return nil
}
