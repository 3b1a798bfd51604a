package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/rafthost/raft-host/shard"
)

// The marks lie apart from the state, since they are no part of a snapshot.
const (
	markSpace  = "m"
	stateSpace = "s"
)

// A storage is one replica's Pebble database. Changes wait in a batch until Commit.
type storage struct {
	db     *pebble.DB
	staged *pebble.Batch
}

type quietLogger struct{ pebble.Logger }

func (quietLogger) Infof(string, ...any) {}

func openStorage(fs vfs.FS, dir string) (*storage, error) {
	db, err := pebble.Open(dir, &pebble.Options{FS: fs, Logger: quietLogger{pebble.DefaultLogger}})
	if err != nil {
		return nil, err
	}
	return &storage{db, db.NewIndexedBatch()}, nil
}

// get returns nil for a key that is absent.
func (s *storage) get(key string) ([]byte, error) {
	value, closer, err := s.staged.Get([]byte(stateSpace + key))
	if errors.Is(err, pebble.ErrNotFound) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer closer.Close()
	return bytes.Clone(value), nil
}

func (s *storage) set(key string, value []byte) error {
	return s.staged.Set([]byte(stateSpace+key), value, nil)
}

func (s *storage) delete(key string) error { return s.staged.Delete([]byte(stateSpace+key), nil) }

func (s *storage) scan(prefix string, visit func(value []byte) (more bool, err error)) error {
	return each(s.db, stateSpace+prefix, func(_, value []byte) (bool, error) { return visit(value) })
}

// bounds holds for keys in ASCII.
func bounds(prefix string) (start, end []byte) { return []byte(prefix), []byte(prefix + "\xff") }

func each(r pebble.Reader, prefix string, visit func(key, value []byte) (more bool, err error)) error {
	start, end := bounds(prefix)
	it, err := r.NewIter(&pebble.IterOptions{LowerBound: start, UpperBound: end})
	if err != nil {
		return err
	}
	for more := it.First(); more && err == nil; more = more && it.Next() {
		more, err = visit(it.Key(), it.Value())
	}
	return errors.Join(err, it.Close())
}

// Commit does not sync: the Raft log has, and a lost commit is applied again.
func (s *storage) Commit(mark shard.Mark) error {
	if err := s.staged.Set(fmt.Append([]byte(markSpace), mark.Slot), mark.Data, nil); err != nil {
		return err
	}
	batch := s.staged
	s.staged = s.db.NewIndexedBatch()
	return errors.Join(batch.Commit(pebble.NoSync), batch.Close())
}

func (s *storage) Marks() (marks [][]byte, err error) {
	err = each(s.db, markSpace, func(_, value []byte) (bool, error) {
		marks = append(marks, bytes.Clone(value))
		return true, nil
	})
	return marks, err
}

func (s *storage) Sync(uint64) error { return s.db.LogData(nil, pebble.Sync) }

// Destroy leaves an empty database, which a later replica of the shard can use.
func (s *storage) Destroy() error {
	start, end := bounds("")
	return s.db.DeleteRange(start, end, pebble.Sync)
}

func (s *storage) Close() error { return errors.Join(s.staged.Close(), s.db.Close()) }

func (s *storage) Snapshot() (shard.Snapshot, error) { return view{s.db.NewSnapshot()}, nil }

// A view is written as keys and values in turn, each after two bytes of length.
type view struct{ *pebble.Snapshot }

func (v view) WriteTo(w io.Writer) (total int64, err error) {
	var pair []byte
	err = each(v, stateSpace, func(key, value []byte) (bool, error) {
		pair = appendField(appendField(pair[:0], key), value)
		n, err := w.Write(pair)
		total += int64(n)
		return true, err
	})
	return total, err
}

func appendField(to, field []byte) []byte {
	return append(binary.BigEndian.AppendUint16(to, uint16(len(field))), field...)
}

func readField(r io.Reader) ([]byte, error) {
	var n uint16
	if err := binary.Read(r, binary.BigEndian, &n); err != nil {
		return nil, err
	}
	field := make([]byte, n)
	_, err := io.ReadFull(r, field)
	return field, err
}

// Restore stages the whole snapshot in memory. A larger ledger would write as it goes.
func (s *storage) Restore(r io.Reader) error {
	start, end := bounds(stateSpace)
	if err := s.staged.DeleteRange(start, end, nil); err != nil {
		return err
	}
	for {
		key, err := readField(r)
		if errors.Is(err, io.EOF) && key == nil {
			return nil
		} else if err != nil {
			return err
		}
		value, err := readField(r)
		if err != nil {
			return err
		}
		if err := s.staged.Set(key, value, nil); err != nil {
			return err
		}
	}
}
