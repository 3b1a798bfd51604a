package host_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

// numbers keeps the number of each command, and counts those that shared an entry.
type numbers struct {
	Seen      []uint64
	LastIndex uint64
	Shared    int
}

func (n *numbers) Apply(_ []byte, at shard.Stamp) (uint64, error) {
	if at.Index == n.LastIndex {
		n.Shared++
	}
	n.Seen, n.LastIndex = append(n.Seen, at.Number), at.Index
	return at.Number, nil
}

func (n *numbers) Query(struct{}) (numbers, error)    { return *n, nil }
func (n *numbers) Split(shard.Info) (*numbers, error) { return n, nil }

func TestCommandsHaveRisingNumbersOnEveryReplica(t *testing.T) {
	kind := shard.InMemory("numbers", &numbers{})
	for _, level := range []uint32{1, 2} {
		config := hosttest.Config{
			Machines:  map[string]shard.Factory{"numbers": kind.Open},
			Configure: func(c *host.Config) { c.MaxLevel, c.LogBytes = level, 64<<10 },
		}
		withJournal(t, config, func(t *testing.T, f apiFixture) {
			var told []uint64
			write := func(through string, id shard.ID) {
				t.Helper()
				var writes []host.Future[uint64]
				for range 50 {
					writes = append(writes, host.Bind(kind, f.Host(through).Shard(id)).Submit(f.ctx, make([]byte, 1<<10)))
				}
				for _, w := range writes {
					n, err := w.Wait()
					if f.ok(err); n == 0 || len(told) > 0 && n <= told[len(told)-1] {
						t.Fatalf("at level %d, shard %d gave the number %d after %v", level, id, n, told)
					}
					told = append(told, n)
				}
			}
			f.create(2, "numbers")
			for _, name := range f.Names() {
				f.lead(2, name)
				write("b", 2)
				f.Crash(name)
				f.Restart(name)
			}
			f.ok(f.Host("a").Shard(2).Split(f.ctx, 3, nil))
			write("a", 3)
			f.Add("d")
			f.ok(f.Host("a").Shard(3).Change(f.ctx, shard.Change{Voters: f.IDs("a", "b", "d")}))
			write("d", 3)
			f.replicasAgree(3)
			got, err := host.Bind(kind, f.Host("d").Shard(3)).ReadStale(f.ctx, struct{}{})
			if f.ok(err); !slices.Equal(got.Seen, told) || got.Shared == 0 {
				t.Fatalf("the newcomer has %v, of which %d shared an entry; the callers were told %v", got.Seen, got.Shared, told)
			}
			if level > 1 {
				var export bytes.Buffer
				f.ok(f.Host("a").Shard(3).Export(f.ctx, &export))
				f.ok(f.Host("a").Import(f.ctx, host.Spec{ID: 4}, &export))
				write("c", 4)
			}
		})
	}
}
