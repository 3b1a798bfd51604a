package multishard

import (
	"bytes"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
)

func (m *tally) storedPages() (pages, size int) {
	for name, value := range m.disk {
		if name[0] == pageLetter {
			pages, size = pages+1, size+len(value)
		}
	}
	return pages, size
}

// beginJournal leaves one page, and votes that keep the shard from being idle.
func (m *tally) beginJournal() {
	m.t.Helper()
	for i := range uint64(minPageNames) {
		m.apply(about(txnfmt.Prepare, 1+i, 1, string(rune('a'+i))))
	}
	m.save()
	if pages, _ := m.storedPages(); pages != 1 {
		m.t.Fatalf("the journal has %d pages", pages)
	}
}

func TestAJournalIsFoldedAtItsLimitOfPages(t *testing.T) {
	m, most := newTally(t), 0
	m.beginJournal()
	for time := range uint64(maxPages + 1) {
		m.expect(txnfmt.None, about(txnfmt.Inquire, 9, 2+time, "z"))
		pages, _ := m.storedPages()
		most = max(most, pages)
	}
	if pages, _ := m.storedPages(); most != maxPages || pages != 0 {
		t.Fatalf("the journal has %d pages, and had up to %d", pages, most)
	}
}

func TestAJournalIsFoldedAtItsLimitOfBytes(t *testing.T) {
	m := newTally(t)
	m.beginJournal()
	for i := range uint64(8) {
		q := about(txnfmt.Prepare, 10+i, 1, "z")
		q.Proposal.Parts[0].Key = strings.Repeat("z", maxJournalBytes/16+int(i))
		m.expect(txnfmt.OK, q)
		if _, size := m.storedPages(); size > maxJournalBytes {
			t.Fatalf("the journal has %d bytes", size)
		}
	}
}

func TestReplicasAgreeWhereverTheyCommitAndRestart(t *testing.T) {
	steps := []txnfmt.Op{
		txnfmt.Prepare, txnfmt.Prepare, txnfmt.Run, txnfmt.Hold, txnfmt.Reserve, txnfmt.Commit, txnfmt.Commit,
		txnfmt.Forget, txnfmt.Abort, txnfmt.Yield, txnfmt.Renew, txnfmt.Release, txnfmt.Inquire,
	}
	for seed := range uint64(20) {
		r := rand.New(rand.NewPCG(seed, 0))
		// The first is never stored, and each of the others commits half as often as the one before.
		replicas := []*tally{newTally(t), newTally(t), newTally(t), newTally(t), newTally(t)}
		for i := range uint64(600) {
			born := 1 + i/20 + r.Uint64N(6)
			q := about(steps[r.IntN(len(steps))], born, born, []string{"a", "az", "b", "y", "cx"}[born%5])
			if q.Proposal != nil {
				q = by(txnfmt.Caller{Client: born % 3, Seq: born, Floor: born / 2}, q)
			}
			var want []byte
			for n, m := range replicas {
				reply := m.apply(q)
				if got := reply.Append(nil); n == 0 {
					want = got
				} else if !bytes.Equal(got, want) {
					t.Fatalf("seed %d, step %d: replica %d replies %q, want %q", seed, i, n, got, want)
				}
				if i%250 == 249 {
					child := newTally(t)
					child.Participant = m.Split("m")
					child.reopen()
				}
				switch {
				case n == 0 || r.IntN(1<<n) != 0:
				case r.IntN(4) == 0:
					m.reopen()
				default:
					m.save()
				}
			}
		}
		want, _ := replicas[0].MarshalBinary()
		for n, m := range replicas {
			m.reopen()
			if got, _ := m.MarshalBinary(); !bytes.Equal(got, want) {
				t.Fatalf("seed %d: replica %d has\n%q, want\n%q", seed, n, got, want)
			}
		}
	}
}
