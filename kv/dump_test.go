package kv

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/kv/ops"
)

func TestADumpIsLoadedWithItsVersionsAndExpiries(t *testing.T) {
	source, later := newReplica(t), time.Now().Add(time.Hour).UnixMilli()
	source.do(putUntil(low, "stays", later))
	source.do(putUntil("c", "lapses before the load", source.now+1))
	source.do(put("f", strings.Repeat("v", ops.MaxValueBytes)))
	source.do(put(high, "deleted"))
	last := source.do(put(high, "again")).Version
	source.do(on(ops.Delete, high))
	dump := source.image()

	ctx, nodes := startNodes(t, t.TempDir(), "abc", 16)
	s := nodes[0]
	load := func() {
		_, err := ReadDump(bytes.NewReader(dump), func(part []byte, _ int) error { return s.Load(ctx, part) })
		must(t, err)
	}
	load()
	for _, key := range []string{low, "f"} {
		want, err := source.read(view{}, on(ops.Get, key))
		must(t, err)
		got, err := s.Do(ctx, only(on(ops.Get, key)))
		if err != nil || !reflect.DeepEqual(got.Results, want) {
			t.Errorf("%s differs after the load: %v", key, err)
		}
	}
	if n, err := s.Count(ctx); n != 2 || err != nil {
		t.Errorf("%d keys, %v", n, err)
	}
	// Some of these go to shards that were given no key.
	for _, key := range []string{low, high, "d", "e", "g", "h"} {
		if version, err := s.Put(ctx, []byte(key), []byte("new")); err != nil || version <= last+versionGap {
			t.Errorf("%s got version %d, which the source may have given out: %v", key, version, err)
		}
	}
	load()
	if got, err := s.Do(ctx, only(on(ops.Get, low))); err != nil || string(got.Results[0].Value) != "new" {
		t.Errorf("a second load left %+v, %v", got, err)
	}
	if err := s.Load(ctx, dump[:20]); !errors.Is(err, ops.ErrInvalid) {
		t.Errorf("a broken part gave %v", err)
	}
}

func TestPartsSpanOnlyTheirOwnSlots(t *testing.T) {
	r := newReplica(t)
	for i := range 64 {
		r.do(put(fmt.Sprint(i), strings.Repeat("v", partBytes/8)))
	}
	var parts, slots int
	_, err := ReadDump(bytes.NewReader(r.image()), func(part []byte, _ int) error {
		info, err := ReadDump(bytes.NewReader(part), nil)
		parts, slots = parts+1, slots+info.LastSlot-info.FirstSlot+1
		return err
	})
	if err != nil || parts < 8 || slots > 2*ops.Slots {
		t.Fatalf("%d parts span %d slots: %v", parts, slots, err)
	}
}

func FuzzReadDump(f *testing.F) {
	r := newReplica(f)
	f.Add(r.image())
	r.do(put(low, "v"))
	r.do(putUntil(high, "w", 5000))
	whole := r.image()
	f.Add(whole)
	f.Add(whole[:len(whole)-2])
	f.Add(append(bytes.Clone(whole), 0))
	f.Add(bytes.Replace(whole, []byte(snapshotMagic), []byte("RHKV\x02"), 1))
	f.Add([]byte("\xff\xff\xff\xff\xff\xff\xff\xff\x7f"))
	f.Fuzz(func(t *testing.T, dump []byte) {
		var total int64
		info, err := ReadDump(bytes.NewReader(dump), func(part []byte, keys int) error {
			if info, err := ReadDump(bytes.NewReader(part), nil); err != nil || info.Keys != int64(keys) {
				t.Fatalf("a part of %d keys reads as %+v, %v", keys, info, err)
			}
			total += int64(keys)
			return nil
		})
		if err == nil && total != info.Keys {
			t.Fatalf("the parts hold %d keys of %d", total, info.Keys)
		}
	})
}
