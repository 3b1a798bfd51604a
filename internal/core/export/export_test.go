package export_test

import (
	"bytes"
	"encoding/hex"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/rafthost/raft-host/internal/core/export"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

func write(t *testing.T, snapshot []byte) []byte {
	var b bytes.Buffer
	err := export.Write(&b, &wire.ExportHeader{Kind: "k", Index: 7}, func(w io.Writer) error { _, err := w.Write(snapshot); return err })
	if err != nil {
		t.Fatal(err)
	}
	return b.Bytes()
}

func read(stream []byte) ([]byte, error) {
	r, err := export.NewReader(iotest.DataErrReader(bytes.NewReader(stream)))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(r)
}

func TestSnapshotsOfAnySizeComeBack(t *testing.T) {
	for _, size := range []int{0, 1, 64<<10 - 1, 64 << 10, 64<<10 + 1, 200 << 10} {
		want := bytes.Repeat([]byte("abcdefg"), size)[:size]
		if got, err := read(write(t, want)); err != nil || !bytes.Equal(got, want) {
			t.Errorf("%d bytes came back as %d: %v", size, len(got), err)
		}
	}
}

func TestTheLayoutIsFixed(t *testing.T) {
	const want = "5248455801" + "00000005" + "12016b2007" + "00000002" + "6869" + "00000000"
	if got := hex.EncodeToString(write(t, []byte("hi"))); !strings.HasPrefix(got, want) || len(got) != len(want)+64 {
		t.Errorf("got %s, want %s and a hash", got, want)
	}
}

func TestEveryDamageIsRefused(t *testing.T) {
	whole := write(t, []byte("some state"))
	damaged := [][]byte{append(slices.Clone(whole), 0)}
	for i := range whole {
		damaged = append(damaged, whole[:i])
		for bit := range 8 {
			flipped := slices.Clone(whole)
			flipped[i] ^= 1 << bit
			damaged = append(damaged, flipped)
		}
	}
	for _, stream := range damaged {
		if _, err := read(stream); !errors.Is(err, shard.ErrBadExport) {
			t.Errorf("%x: %v", stream, err)
		}
	}
}
