package sim

import (
	"encoding/binary"
	"path/filepath"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/wal"
)

const dataDir = "/data"

var logDir = filepath.Join(dataDir, engine.LogDir)

// A disk is a host's file system, with an account of what is durable in it. The
// account comes from the bytes that are written and synced, and never from what
// the engine believes.
type disk struct {
	*memfs.FS
	host *host
	// shards is what a replay of the synced log would give, by shard.
	shards []replica.Stored
	// deleted holds the names of the snapshot files that have been removed.
	deleted map[string]bool
	// following is false while the log is being opened, which writes its last
	// batch again.
	following bool
}

// reread replaces the account with a replay of what a power cut would leave. It is
// needed when the log has been opened, and when it has dropped segments.
func (d *disk) reread() {
	w := d.host.world
	clear(d.shards)
	if err := wal.Read(d.Durable(), logDir, uint64(d.host.id), func(_ wal.Batch, batch []byte) error {
		return codec.DecodeBatch(batch, func(r *codec.Record) error { return d.shards[r.Shard-1].Fold(r, wal.Part{}) })
	}); err != nil {
		w.failf("host %d could not read its log after a power cut: %v", d.host.id, err)
	}
	d.following = true
	w.checkRecoverable()
}

// synced adds a batch that has become durable.
func (d *disk) synced(batch []byte) {
	w := d.host.world
	if err := codec.DecodeBatch(batch, func(r *codec.Record) error {
		if r.Kind == codec.RecordRemoval || r.Kind == codec.RecordTombstone {
			w.group(r.Shard).checkRemoval(d.host, r.Replica)
		}
		return d.shards[r.Shard-1].Fold(r, wal.Part{})
	}); err != nil {
		w.failf("host %d has stored a batch that it could not replay: %v", d.host.id, err)
	}
	w.checkRecoverable()
}

func (d *disk) Create(name string) (vfs.File, error) { return d.follow(name, d.FS.Create) }

func (d *disk) Open(name string) (vfs.File, error) { return d.follow(name, d.FS.Open) }

func (d *disk) follow(name string, open func(string) (vfs.File, error)) (vfs.File, error) {
	f, err := open(name)
	switch {
	case err != nil:
		return nil, err
	case filepath.Dir(name) == logDir:
		return &segment{File: f, disk: d}, nil
	case isImage(name):
		return &image{File: f, host: d.host}, nil
	}
	return f, nil
}

func (d *disk) Remove(name string) error {
	err := d.FS.Remove(name)
	if err == nil && isImage(name) {
		d.deleted[filepath.Base(name)] = true
		if !d.following {
			d.reread() // opening the log may have made a batch durable that no sync had covered
		}
		d.host.world.checkRecoverable()
	}
	return err
}

func isImage(name string) bool { return filepath.Ext(name) == ".snap" }

// An image is an open snapshot file. It is written in order, and synced when it is whole.
type image struct {
	vfs.File
	host    *host
	written []byte
}

func (i *image) WriteAt(b []byte, offset int64) (int, error) {
	i.written = append(i.written, b...)
	return i.File.WriteAt(b, offset)
}

func (i *image) Sync() error {
	i.host.checkLevel("stores", checkReleasedSnapshot, i.written)
	return i.File.Sync()
}

// A segment is an open file of the log.
type segment struct {
	vfs.File
	disk *disk
	// unsynced is the batch that was written last, until it is synced.
	unsynced []byte
}

func (s *segment) WriteAt(b []byte, offset int64) (int, error) {
	if h := s.disk.host; offset == 0 {
		h.checkLevel("stores", checkReleasedHeader, b)
	} else if s.disk.following {
		s.unsynced = appendBatch(s.unsynced[:0], b, offset)
		h.checkLevel("stores", releasedBatch.check, s.unsynced)
	}
	return s.File.WriteAt(b, offset)
}

func (s *segment) Sync() error {
	err := s.File.Sync()
	if err == nil && len(s.unsynced) > 0 {
		s.disk.synced(s.unsynced)
	}
	s.unsynced = s.unsynced[:0]
	return err
}

// appendBatch appends the batch that a write to a segment holds, if it holds one.
// Package wal draws the sectors. No batch here is large enough to take two writes.
func appendBatch(batch, sectors []byte, offset int64) []byte {
	const sectorBytes, stampBytes = 512, 16
	if len(sectors) < sectorBytes {
		return batch
	}
	start, length := binary.LittleEndian.Uint32(sectors[8:]), binary.LittleEndian.Uint32(sectors[12:])
	if int64(start)*sectorBytes != offset || length > wal.MaxPayloadBytes {
		return batch
	}
	for left := int(length); left > 0; left, sectors = left-(sectorBytes-stampBytes), sectors[sectorBytes:] {
		batch = append(batch, sectors[stampBytes:min(stampBytes+left, sectorBytes)]...)
	}
	return batch
}
