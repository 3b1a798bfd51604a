package results

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// A model is the table's rules, done the slow and plain way.
type model struct {
	spec      codec.ShardSpec
	clients   []*modelClient // from the quietest
	watermark uint64
}

type modelClient struct {
	id, index, floor, highest uint64
	results                   map[uint64][]byte
}

func (m *model) admit(cmd codec.Command, index uint64, result []byte) (Verdict, []byte) {
	c := &modelClient{id: cmd.ID.Client, results: map[uint64][]byte{}}
	if i := slices.IndexFunc(m.clients, func(o *modelClient) bool { return o.id == c.id }); i >= 0 {
		c = m.clients[i]
	}
	switch saved, ok := c.results[cmd.ID.Seq]; {
	case ok:
		return Repeat, saved
	case cmd.ID.Since < m.watermark || cmd.ID.Seq < c.floor:
		return Expired, nil
	case cmd.After > c.highest:
		return OutOfOrder, nil
	}
	c.results[cmd.ID.Seq] = result
	c.index, c.floor, c.highest = index, max(c.floor, cmd.ID.Floor), max(c.highest, cmd.ID.Seq)
	m.clients = append(slices.DeleteFunc(m.clients, func(o *modelClient) bool { return o == c }), c)
	return Run, result
}

func (m *model) bytes() (n uint64) {
	for _, c := range m.clients {
		for _, r := range c.results {
			n += resultOverhead + uint64(len(r))
		}
	}
	return n
}

func (m *model) settle() {
	for _, c := range m.clients {
		maps.DeleteFunc(c.results, func(seq uint64, _ []byte) bool { return seq < c.floor })
	}
	for uint64(len(m.clients)) > m.spec.MaxClients || m.bytes() > m.spec.MaxResultBytes {
		m.watermark, m.clients = m.clients[0].index, m.clients[1:]
	}
}

// A workload is clients whose writes are lost, repeated and overtaken.
type workload struct {
	*rand.Rand
	seqs [8]uint64
	sent []codec.Command
}

func (w *workload) next(index uint64) codec.Command {
	for range w.IntN(3) + max(0, 1-len(w.sent)) {
		client := w.Uint64N(1 + w.Uint64N(8))
		w.seqs[client]++
		seq := w.seqs[client]
		cmd := codec.Command{ID: shard.RequestID{Client: client + 1, Seq: seq, Floor: seq - w.Uint64N(min(seq, 20)), Since: index - 1}}
		if w.IntN(4) == 0 {
			cmd.After = seq - 1
		}
		w.sent = append(w.sent, cmd)
	}
	return w.sent[len(w.sent)-1-w.IntN(min(len(w.sent), 1<<w.IntN(7)))]
}

func TestTableAgreesWithItsModelItsImageAndItsJournal(t *testing.T) {
	verdicts := map[Verdict]int{}
	for seed := range uint64(100) {
		w := workload{Rand: rand.New(rand.NewPCG(seed, 0))}
		m := model{spec: codec.ShardSpec{MaxClients: 1 + w.Uint64N(9), MaxResultBytes: 100 << w.IntN(8)}}
		table, ran := New(m.spec), map[[2]uint64]bool{}
		image, journal := table.Append(nil), []byte(nil)
		for index := uint64(1); index < 100; index++ {
			now := table.Clock(w.Int64N(1000))
			var saves, checks []func()
			for i := range 1 + w.IntN(6) {
				cmd := w.next(index)
				want, result := m.admit(cmd, index, fmt.Append(make([]byte, w.IntN(20)), index, i))
				got, slot := table.Admit(&cmd, index)
				write := [2]uint64{cmd.ID.Client, cmd.ID.Seq}
				if verdicts[got]++; got != want || got == Run && ran[write] {
					t.Fatalf("seed %d, entry %d: %+v got verdict %d, want %d; it had run: %t", seed, index, cmd, got, want, ran[write])
				}
				if got == Run {
					ran[write] = true
					saves = append(saves, func() {
						table.Save(slot, result)
						journal = AppendResult(journal, cmd.ID, result)
					})
				}
				checks = append(checks, func() {
					if got <= Repeat && !bytes.Equal(slot.Result(), result) {
						t.Fatalf("seed %d, entry %d: %+v got result %q, want %q", seed, index, cmd, slot.Result(), result)
					}
				})
			}
			journal = AppendEntry(journal, index, now, 0, len(saves))
			for _, fn := range slices.Concat(saves, checks) {
				fn()
			}
			table.Settle(index)
			m.settle()

			rebuilt := New(m.spec)
			if rebuilt.Load(image) != nil || rebuilt.Replay(journal) != nil || !bytes.Equal(rebuilt.Append(nil), table.Append(nil)) {
				t.Fatalf("seed %d, entry %d: the image and the journal do not give the table", seed, index)
			}
			if want := m.bytes() + resultOverhead*uint64(len(m.clients)); table.Bytes() != want || rebuilt.Bytes() != want {
				t.Fatalf("seed %d, entry %d: the table counts %d bytes and its copy %d, want %d", seed, index, table.Bytes(), rebuilt.Bytes(), want)
			}
			if w.IntN(10) == 0 {
				table, image, journal = rebuilt, rebuilt.Append(nil), nil
			}
		}
	}
	for v := Run; v <= OutOfOrder; v++ {
		if verdicts[v] < 100 {
			t.Errorf("verdict %d came only %d times", v, verdicts[v])
		}
	}
}

func TestTheClockNeverGoesBack(t *testing.T) {
	table, loaded := New(codec.ShardSpec{}), New(codec.ShardSpec{})
	table.Clock(7)
	if err := loaded.Load(table.Append(nil)); err != nil || table.Clock(3) != 7 || loaded.Clock(3) != 7 || loaded.Clock(8) != 8 {
		t.Errorf("the clock went back, or stuck: %v", err)
	}
}

func TestACutImageOrJournalIsRefused(t *testing.T) {
	spec := codec.ShardSpec{MaxClients: 1, MaxResultBytes: 100}
	table := New(spec)
	journal := AppendResult(AppendEntry(nil, 1, 1, 0, 1), shard.RequestID{Client: 1, Seq: 1}, []byte("result"))
	if err := table.Replay(journal); err != nil {
		t.Fatal(err)
	}
	for n := 1; n < len(journal); n++ {
		if New(spec).Replay(journal[:n]) == nil {
			t.Errorf("%d bytes of a journal were accepted", n)
		}
	}
	const emptyTableBytes = 2
	for image := table.Append(nil); len(image) > 0; {
		if image = image[:len(image)-1]; len(image) != emptyTableBytes && New(spec).Load(image) == nil {
			t.Errorf("%d bytes of an image were accepted", len(image))
		}
	}
}
