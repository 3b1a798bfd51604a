package testmachine

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"maps"
	"math"
	"slices"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// Dir holds a file for each machine of kind Disk.
const Dir = "machines"

// A disk machine appends a checksummed record for each commit, and takes all the
// liberties that shard.Durable allows: it syncs only when told, and is garbage
// from the start of a Restore until the next Commit.
type disk struct {
	machine
	path  string
	file  vfs.File
	size  int64
	marks map[uint64][]byte
}

// noSlot is in a record without a mark.
const noSlot = math.MaxUint64

func openDisk(m machine) (shard.StateMachine, error) {
	d := &disk{machine: m, path: fmt.Sprintf("%s/%d", Dir, m.info.ID), marks: map[uint64][]byte{}}
	files, open := m.all.FS, m.all.FS.Open
	if err := files.MkdirAll(Dir); err != nil {
		return nil, err
	}
	data, err := vfs.ReadFile(files, d.path)
	if errors.Is(err, fs.ErrNotExist) {
		open = files.Create
	} else if err != nil {
		return nil, err
	}
	for c := codec.NewCursor(data); c.More(); {
		body, sum := c.Bytes(), c.Fixed()
		if len(body) == 0 || sum != uint64(crc32.ChecksumIEEE(body)) {
			break
		}
		record := codec.NewCursor(body)
		d.note(Parse(record.Bytes()), record.Uint(), record.Rest())
	}
	if d.file, err = open(d.path); err != nil {
		return nil, err
	}
	return d, errors.Join(d.file.Truncate(d.size), d.file.Sync(), files.SyncDir(Dir))
}

// note takes in a record, and returns its bytes.
func (d *disk) note(s State, slot uint64, mark []byte) []byte {
	if d.state = s; slot != noSlot {
		d.marks[slot] = bytes.Clone(mark)
	}
	body := append(binary.AppendUvarint(codec.AppendSized(nil, s.bytes()), slot), mark...)
	record := binary.LittleEndian.AppendUint64(codec.AppendSized(nil, body), uint64(crc32.ChecksumIEEE(body)))
	d.size += int64(len(record))
	return record
}

func (d *disk) append(s State, slot uint64, mark []byte) error {
	at := d.size
	_, err := d.file.WriteAt(d.note(s, slot, mark), at)
	return err
}

func (d *disk) Restore(r io.Reader) error {
	if err := d.append(State{Count: math.MaxUint32}, noSlot, nil); err != nil {
		return err
	}
	return d.machine.Restore(r)
}

func (d *disk) Commit(m shard.Mark) error { return d.append(d.state, uint64(m.Slot), m.Data) }

func (d *disk) Marks() ([][]byte, error) { return slices.Collect(maps.Values(d.marks)), nil }

func (d *disk) Sync(uint64) error { return d.file.Sync() }

func (d *disk) Destroy() error {
	return errors.Join(d.Close(), d.all.FS.Remove(d.path), d.all.FS.SyncDir(Dir))
}

func (d *disk) Close() error {
	if err := d.file.Close(); !errors.Is(err, fs.ErrClosed) {
		return err
	}
	return nil
}
