package archive

import (
	"errors"
	"fmt"
	"io"

	"github.com/rafthost/raft-host/internal/core/export"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A Summary is what a restore must know of a backup before it begins. Its JSON is part of the
// public API: see [Summary.Encode].
type Summary struct {
	Header
	Digest []byte `json:"digest"`
	// AppVersion is the highest that any export needs.
	AppVersion uint32 `json:"app_version"`
	// Names counts the named shards by kind, and Spaces lists the others by kind, in key order.
	Names  map[string]int     `json:"names"`
	Spaces map[string][]Entry `json:"spaces"`
	// Dropped are the ordinals of the entries that do not count, in rising order.
	Dropped []int `json:"dropped"`
}

// Shards returns how many shards the backup holds.
func (s *Summary) Shards() (n int) {
	for _, count := range s.Names {
		n += count
	}
	for _, entries := range s.Spaces {
		n += len(entries)
	}
	return n
}

// Ranges returns the ranges of a key space, or an error unless they cover every key once.
func (s *Summary) Ranges(kind string) ([]router.Range, error) {
	var ranges []router.Range
	for _, e := range s.Spaces[kind] {
		ranges = append(ranges, e.Range())
	}
	if _, err := router.NewMap(0, ranges); err != nil {
		return nil, damaged("the key space %q: %v", kind, err)
	}
	return ranges, nil
}

// Check reads a whole backup, and the exports in it, in bounded memory.
func Check(in io.Reader) (*Summary, error) {
	r, err := NewReader(in, nil)
	if err != nil {
		return nil, err
	}
	s := &Summary{Header: r.Header, Names: map[string]int{}, Spaces: map[string][]Entry{}}
	for ordinal := 0; ; ordinal++ {
		e, err := r.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		appVersion, fault := checkExport(r, e)
		if fault != nil && !errors.Is(fault, shard.ErrBadExport) {
			return nil, fault
		} else if _, err := io.Copy(io.Discard, r); err != nil {
			return nil, err
		}
		if e.Restart {
			*s = Summary{Header: r.Header, Names: map[string]int{}, Spaces: map[string][]Entry{}}
			for earlier := range ordinal {
				s.Dropped = append(s.Dropped, earlier)
			}
		}
		switch {
		case !r.kept:
			s.Dropped = append(s.Dropped, ordinal)
			continue
		case fault != nil:
			return nil, damaged("entry %d: %v", ordinal, fault)
		case e.Name != "":
			s.Names[e.Kind]++
		default:
			s.Spaces[e.Kind] = append(s.Spaces[e.Kind], e)
		}
		s.AppVersion = max(s.AppVersion, appVersion)
	}
	for kind := range s.Spaces {
		if _, err := s.Ranges(kind); err != nil {
			return nil, err
		}
	}
	s.Digest = r.Digest
	return s, nil
}

func checkExport(in io.Reader, e Entry) (appVersion uint32, err error) {
	r, err := export.NewReader(in)
	if err != nil {
		return 0, err
	}
	if _, err = io.Copy(io.Discard, r); err == nil && r.Header.GetKind() != e.Kind {
		err = fmt.Errorf("%w: it is of another kind than its entry", shard.ErrBadExport)
	}
	return r.Header.GetAppVersion(), err
}

// A Checked is a backup that its sender has checked already, and that can be read only once.
type Checked struct {
	io.Reader
	Summary *Summary
}

// Seek always fails.
func (Checked) Seek(int64, int) (int64, error) { return 0, errors.ErrUnsupported }

// Open checks a backup, unless it is a [Checked], and returns a reader at its start.
func Open(in io.ReadSeeker) (*Summary, *Reader, error) {
	checked, ok := in.(Checked)
	if !ok {
		start, err := in.Seek(0, io.SeekCurrent)
		if err == nil {
			checked.Summary, err = Check(in)
		}
		if err == nil {
			_, err = in.Seek(start, io.SeekStart)
		}
		if err != nil {
			return nil, nil, err
		}
	}
	r, err := NewReader(in, checked.Summary.Dropped)
	return checked.Summary, r, err
}

// Unwritten reads the start of an export, and reports whether its shard was never written to.
func Unwritten(in io.Reader) (bool, error) {
	r, err := export.NewReader(in)
	if err != nil {
		return false, err
	}
	return r.Header.GetUnwritten(), nil
}
