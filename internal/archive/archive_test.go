package archive_test

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/internal/archive"
	"github.com/rafthost/raft-host/internal/core/export"
	"github.com/rafthost/raft-host/internal/core/wire"
)

// write gives each entry an export of kind k, after an attempt that broke off.
func write(t *testing.T, entries ...archive.Entry) []byte {
	var b bytes.Buffer
	w := archive.NewWriter(&b, archive.Header{Cluster: "c"})
	for _, e := range entries {
		w.Begin(e)
		_, err := w.Write([]byte("RHEX"))
		err = errors.Join(err, w.End(false))
		w.Begin(e)
		if err := errors.Join(err, export.Write(w, &wire.ExportHeader{Kind: "k"}, func(io.Writer) error { return nil }), w.End(true)); err != nil {
			t.Fatal(err)
		}
	}
	if err := w.Finish(); err != nil {
		t.Fatal(err)
	}
	return b.Bytes()
}

func TestEveryDamageIsRefused(t *testing.T) {
	whole := write(t, archive.Entry{Kind: "k", Name: "n"})
	if s, err := archive.Check(bytes.NewReader(whole)); err != nil || s.Names["k"] != 1 || !slices.Equal(s.Dropped, []int{0}) {
		t.Fatalf("got %+v, %v", s, err)
	}
	damaged := [][]byte{
		append(slices.Clone(whole), 0),
		write(t, archive.Entry{Kind: "other", Name: "n"}),
		write(t, archive.Entry{Kind: "k", End: []byte("m")}),
	}
	for i := range whole {
		flipped := slices.Clone(whole)
		flipped[i] ^= 1 << (i % 8)
		damaged = append(damaged, whole[:i], flipped)
	}
	for _, stream := range damaged {
		if _, err := archive.Check(bytes.NewReader(stream)); !errors.Is(err, archive.ErrDamaged) {
			t.Errorf("%q: %v", stream, err)
		}
	}
}
