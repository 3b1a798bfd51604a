package pebbledb

import (
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	hostfs "github.com/rafthost/raft-host/internal/base/vfs"
)

// A pebbleMount is a test's file system that can hold the database too. It puts
// itself in the options, and may shrink the sizes in them.
type pebbleMount interface{ ConfigurePebble(*pebble.Options) }

// chooseFS lets a test that has mounted a disk over the folder decide where the files go.
func chooseFS(o *pebble.Options, dir string) {
	mounted := hostfs.For(dir)
	if m, ok := mounted.(pebbleMount); ok {
		m.ConfigurePebble(o)
	} else if o.FS == nil && mounted != hostfs.OS {
		Mount(o, mounted)
	} else if o.FS == nil {
		o.FS = vfs.Default
	}
}

// Mount puts a database on a simulated disk.
func Mount(o *pebble.Options, fs hostfs.FS) {
	s := scheduler{failed: new(atomic.Bool)}
	o.FS, o.Experimental.CompactionScheduler = pebbleFS{fs}, s
	if l := o.EventListener; l != nil {
		report := l.BackgroundError
		l.BackgroundError = func(err error) { s.failed.Store(true); report(err) }
	}
}

// A scheduler lets every compaction run until one fails. Pebble would retry that one
// without a pause, and the clock of package synctest would never move.
type scheduler struct{ failed *atomic.Bool }

func (s scheduler) TrySchedule() (bool, pebble.CompactionGrantHandle) { return !s.failed.Load(), s }

func (scheduler) Register(int, pebble.DBForCompaction)              {}
func (scheduler) Unregister()                                       {}
func (scheduler) UpdateGetAllowedWithoutPermission()                {}
func (scheduler) Started()                                          {}
func (scheduler) MeasureCPU(pebble.CompactionGoroutineKind)         {}
func (scheduler) CumulativeStats(pebble.CompactionGrantHandleStats) {}
func (scheduler) Done()                                             {}
