package clustersim

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
)

// Ballast is keys that no client touches. It gives snapshots their size, and must be
// whole at the end. Some runs dump it, flush the store, and restore it during the storm.

const (
	ballastPrefix = "ballast/"
	ballastKeys   = 24
)

// A backup is the ballast's keys, and in a run that restores them, their dump.
type backup struct {
	entries map[string]ops.Entry
	// parts are those that are yet to be loaded.
	parts [][]byte
}

func isBallast(e ops.Entry) bool { return bytes.HasPrefix(e.Key, []byte(ballastPrefix)) }

// fill writes the ballast. A power cut at the founding may make it start over.
func (w *world) fill(r *rand.Rand) error {
	w.backup = backup{entries: map[string]ops.Entry{}}
	p := w.anyProcess(r)
	ctx, cancel := p.within(w.running, 10*time.Second)
	defer cancel()
	if _, err := p.replicas(); err != nil || w.ballastBytes == 0 {
		return err
	}
	for i := range ballastKeys {
		e := ops.Entry{Key: fmt.Append(nil, ballastPrefix, i), Value: []byte(filler[i:][:w.ballastBytes/ballastKeys])}
		var err error
		if e.Version, err = p.store.Put(ctx, e.Key, e.Value); err != nil {
			return err
		}
		w.backup.entries[string(e.Key)] = e
	}
	if !w.restore {
		return nil
	}
	for _, s := range p.ranges() {
		var dump bytes.Buffer
		if _, err := w.node(s.Hosts[0]).current().store.Dump(ctx, s.Shard, &dump); err != nil {
			return err
		}
		if _, err := kv.ReadDump(&dump, func(part []byte, _ int) error {
			w.backup.parts = append(w.backup.parts, part)
			return nil
		}); err != nil {
			return err
		}
	}
	return p.store.Flush(ctx)
}

// restoreBackup spreads the loading of the parts over the storm.
func (w *world) restoreBackup() {
	r := w.source(w.seed + 1)
	for len(w.backup.parts) > 0 && sleep(w.storm, upTo(r, stormTime/2)) {
		if p := w.anyProcess(r); p != nil {
			actor{w, r, p}.passSoon(partSent)
			if w.loadPart(p) != nil {
				w.reach(restoreRetried)
			}
		}
	}
}

func (w *world) loadPart(p *process) error {
	ctx, cancel := p.within(w.running, time.Second)
	defer cancel()
	err := p.store.Load(ctx, w.backup.parts[0])
	if err == nil {
		w.backup.parts = w.backup.parts[1:]
	}
	return err
}

// check compares the ballast among all the store's entries with what was written.
func (b *backup) check(all []ops.Entry) error {
	missing := maps.Clone(b.entries)
	for _, got := range all {
		if want := missing[string(got.Key)]; isBallast(got) && (got.Version != want.Version || !bytes.Equal(got.Value, want.Value)) {
			return fmt.Errorf("%q has version %d and %d bytes, and had %d and %d", got.Key, got.Version, len(got.Value), want.Version, len(want.Value))
		}
		delete(missing, string(got.Key))
	}
	if len(missing) > 0 {
		return fmt.Errorf("%q are gone", slices.Sorted(maps.Keys(missing)))
	}
	return nil
}
