package directory

import (
	"log/slog"
	"path/filepath"
	"slices"
	"sync"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/shard"
)

// Names is one host's stored copy of the records. It is safe for concurrent use.
type Names struct {
	log *slog.Logger
	// writing admits one change at a time, and guards file. It is no mutex, since waiting
	// for one would stop the clock of testing/synctest.
	writing chan struct{}
	file    namesFile

	mu    sync.RWMutex
	table *table
}

func openNames(dir string, log *slog.Logger) *Names {
	path := filepath.Join(dir, namesName)
	n := &Names{log: log, writing: make(chan struct{}, 1), file: namesFile{fs: vfs.For(path), path: path}}
	var err error
	if n.table, err = n.file.read(); err != nil {
		log.Warn("Some of the stored names of shards are unusable; fetching them again", "file", path, "error", err)
	}
	return n
}

// merge stores a page before it is used, so that a name which was known is known after a crash.
func (n *Names) merge(page *directorypb.Names) {
	n.writing <- struct{}{}
	defer func() { <-n.writing }()
	if page.Version <= n.table.version {
		return
	}
	n.warn(n.file.add(n.table, page))
	n.mu.Lock()
	defer n.mu.Unlock()
	n.table.merge(page)
	n.table.trim()
}

func (n *Names) replace(t *table) {
	n.writing <- struct{}{}
	defer func() { <-n.writing }()
	if t.version <= n.table.version {
		return
	}
	n.warn(n.file.rewrite(t.whole()))
	n.mu.Lock()
	defer n.mu.Unlock()
	n.table = t
}

// warn lets a host with a full disk go on finding shards.
func (n *Names) warn(err error) {
	if err != nil {
		n.log.Warn("The names of shards were not stored; trying again at their next change", "file", n.file.path, "error", err)
	}
}

func read[T any](n *Names, get func(*table) T) T {
	n.mu.RLock()
	defer n.mu.RUnlock()
	return get(n.table)
}

// Version rises with every change.
func (n *Names) Version() uint64 { return read(n, func(t *table) uint64 { return t.version }) }

// NextShard returns an ID from which on the copy has heard of no reservation.
func (n *Names) NextShard() uint64 { return read(n, func(t *table) uint64 { return t.nextShard }) }

// Len returns how many names are held.
func (n *Names) Len() int { return read(n, func(t *table) int { return t.named }) }

// ByName returns the record that holds a name, or nil.
func (n *Names) ByName(kind, name string) *directorypb.Record {
	return read(n, func(t *table) *directorypb.Record { return t.byName(kind, name) })
}

// ReadyID returns the shard that has a name and is ready, or zero. It allocates nothing.
func (n *Names) ReadyID(kind, name string) shard.ID {
	n.mu.RLock()
	defer n.mu.RUnlock()
	if e := n.table.entryAt(n.table.nameSlot(kind, name)); e != nil && e.template.State == Ready {
		return shard.ID(e.id)
	}
	return 0
}

// ByID returns a shard's record, or nil.
func (n *Names) ByID(id shard.ID) *directorypb.Record {
	return read(n, func(t *table) *directorypb.Record { return t.byID(uint64(id)) })
}

// All returns the records of the shards that are not forgotten, by ID.
func (n *Names) All() []*directorypb.Record {
	all := slices.DeleteFunc(read(n, (*table).wholeLater)().List, func(r *directorypb.Record) bool { return r.State == Forgotten })
	slices.SortFunc(all, compareIDs)
	return all
}

// Unsettled returns the records of the shards that are being created or removed, by ID.
func (n *Names) Unsettled() []*directorypb.Record { return read(n, (*table).unsettledByID) }

func (n *Names) load(id shard.HostID) int { return read(n, func(t *table) int { return t.load[id] }) }

func (n *Names) position() *directorypb.NamesQuery { return read(n, (*table).position) }

func (n *Names) changes(q *directorypb.NamesQuery) *directorypb.Names {
	return read(n, func(t *table) *directorypb.Names { return t.changes(q) })
}
