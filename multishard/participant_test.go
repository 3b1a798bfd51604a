package multishard

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A tally counts the commits of each key. It refuses the command "no".
type tally struct {
	*Participant
	t      *testing.T
	keys   router.Range
	counts map[string]int
	disk   map[string][]byte
	writes int
	index  uint64
}

func newTally(t *testing.T) *tally {
	return &tally{Participant: NewDurable(), t: t, counts: map[string]int{}, disk: map[string][]byte{}}
}

func (m *tally) Keys() router.Range { return m.keys }

func (m *tally) Prepare(part Part, _ bool, _ shard.Stamp) (Prepared, error) {
	return Prepared{
		Locks: []Lock{{Key: part.Key, Write: true}}, Result: fmt.Append(nil, m.counts[part.Key]), Effect: []byte(part.Key), Refused: string(part.Command) == "no",
	}, nil
}

func (m *tally) Commit(effects [][]byte, _ shard.Stamp) error {
	for _, key := range effects {
		m.counts[string(key)]++
	}
	return nil
}

func (m *tally) save() {
	for name, value := range m.Unsaved() {
		if m.disk[string(name)] = bytes.Clone(value); len(value) == 0 {
			delete(m.disk, string(name))
		}
		m.writes++
	}
}

// reopen replaces the participant by what it has stored, which must be all that it was.
func (m *tally) reopen() {
	m.t.Helper()
	m.save()
	loaded := NewDurable()
	for _, name := range slices.Sorted(maps.Keys(m.disk)) {
		if err := loaded.Load([]byte(name), m.disk[name]); err != nil {
			m.t.Fatal(err)
		}
	}
	before, _ := m.MarshalBinary()
	var decoded Participant
	if err := decoded.UnmarshalBinary(before); err != nil {
		m.t.Fatal(err)
	}
	for _, p := range []*Participant{loaded, &decoded} {
		if after, _ := p.MarshalBinary(); !bytes.Equal(before, after) || p.bytes != m.bytes || p.receiptBytes != m.receiptBytes {
			m.t.Fatalf("the participant was\n%q and is stored as\n%q", before, after)
		}
	}
	m.Participant = loaded
}

func (m *tally) apply(q txnfmt.Request) txnfmt.Reply {
	m.index++
	result, err := m.Apply(m, q.Append(txnfmt.Begin(0)), shard.Stamp{Index: m.index, Number: m.index})
	if err != nil {
		m.t.Fatal(err)
	}
	in := txnfmt.NewReader(result)
	return in.Reply()
}

func (m *tally) expect(want txnfmt.Status, q txnfmt.Request) txnfmt.Reply {
	m.t.Helper()
	reply := m.apply(q)
	if m.reopen(); reply.Status != want {
		m.t.Fatalf("operation %d of transaction %d has status %d, want %d", q.Op, q.Born, reply.Status, want)
	}
	return reply
}

// about makes a request about the keys that are the letters given. The first is the home.
func about(op txnfmt.Op, born, time uint64, keys string) txnfmt.Request {
	q := txnfmt.Request{Op: op, Attempt: txnfmt.Attempt{ID: txnfmt.ID{Born: born, Nonce: 1}, Time: time}, Host: 100 + born, First: keys[:1], Last: keys[len(keys)-1:]}
	if op <= txnfmt.Refuse {
		q.Proposal = &txnfmt.Proposal{Total: len(keys) + 1, Home: keys[:1], Keys: strings.Split(keys, ""), Keep: true, ResultBytes: 1 << 10}
		for i, key := range q.Proposal.Keys {
			q.Proposal.Parts = append(q.Proposal.Parts, txnfmt.Part{Index: i, Key: key, Command: []byte("add")})
		}
	}
	return q
}

func by(caller txnfmt.Caller, q txnfmt.Request) txnfmt.Request {
	q.Proposal.Caller = caller
	return q
}

func TestANoStandsAgainstALatePrepareEvenAfterASplit(t *testing.T) {
	m := newTally(t)
	m.expect(txnfmt.OK, about(txnfmt.Hold, 2, 9, "b"))
	m.expect(txnfmt.None, about(txnfmt.Inquire, 2, 9, "b"))
	m.expect(txnfmt.TooOld, about(txnfmt.Upgrade, 2, 9, "b"))
	m.expect(txnfmt.None, about(txnfmt.Inquire, 1, 10, "x"))
	m.expect(txnfmt.TooOld, about(txnfmt.Prepare, 1, 10, "x"))
	child := newTally(t)
	child.Participant = m.Split("m")
	child.expect(txnfmt.TooOld, about(txnfmt.Prepare, 1, 10, "x"))
	child.expect(txnfmt.OK, about(txnfmt.Prepare, 1, 11, "x"))
	child.expect(txnfmt.None, about(txnfmt.Abort, 1, 10, "x"))
	child.expect(txnfmt.None, about(txnfmt.Commit, 1, 10, "x"))
	child.expect(txnfmt.OK, about(txnfmt.Inquire, 1, 11, "x"))
}

func TestVotesAndLocksFollowASplit(t *testing.T) {
	m, child := newTally(t), newTally(t)
	m.expect(txnfmt.OK, about(txnfmt.Prepare, 1, 1, "az"))
	m.expect(txnfmt.OK, about(txnfmt.Hold, 2, 2, "b"))
	m.keys.End, child.keys.Start, child.Participant = "m", "m", m.Split("m")
	if !m.Blocks(Lock{Key: "a"}) || m.Blocks(Lock{Key: "z"}) || !child.Blocks(Lock{Key: "n", Range: true}) || child.Blocks(Lock{Key: "a"}) {
		t.Fatal("the locks are on the wrong sides")
	}
	m.expect(txnfmt.None, about(txnfmt.Release, 2, 2, "b"))
	m.expect(txnfmt.WrongRange, about(txnfmt.Commit, 1, 1, "az"))
	if home, other := m.expect(txnfmt.OK, about(txnfmt.Inquire, 1, 1, "a")), child.expect(txnfmt.OK, about(txnfmt.Inquire, 1, 1, "z")); len(home.Keys) != 2 || other.Keys != nil {
		t.Fatalf("the home has %q, and the other %q", home.Keys, other.Keys)
	}
	child.expect(txnfmt.OK, about(txnfmt.Commit, 1, 1, "z"))
	child.expect(txnfmt.None, about(txnfmt.Commit, 1, 1, "z"))
	child.expect(txnfmt.None, about(txnfmt.Abort, 1, 1, "z"))
	child.expect(txnfmt.Committed, about(txnfmt.Inquire, 1, 1, "z"))
	child.expect(txnfmt.OK, about(txnfmt.Forget, 1, 1, "z"))
	if !maps.Equal(child.counts, map[string]int{"z": 1}) || !child.Idle() || len(m.counts) != 0 {
		t.Fatalf("the shards have %v and %v", m.counts, child.counts)
	}
}

func TestTheOldestGoesFirst(t *testing.T) {
	m := newTally(t)
	m.expect(txnfmt.OK, about(txnfmt.Prepare, 5, 5, "a"))
	m.expect(txnfmt.Queued, about(txnfmt.Prepare, 1, 6, "ab"))
	m.expect(txnfmt.Queued, about(txnfmt.Prepare, 7, 7, "b"))
	if !m.Blocks(Lock{Key: "b", Write: true}) || m.Blocks(Lock{Key: "b"}) {
		t.Fatal("a queue must hold up writes, and not reads")
	}
	m.expect(txnfmt.OK, about(txnfmt.Commit, 5, 5, "a"))
	m.expect(txnfmt.Queued, about(txnfmt.Prepare, 8, 8, "a"))
	m.expect(txnfmt.OK, about(txnfmt.Prepare, 1, 9, "ab"))

	// Nobody queues behind a transaction that may block for long.
	m.expect(txnfmt.OK, about(txnfmt.Inquire, 1, 9, "ab"))
	if m.expect(txnfmt.Blocked, about(txnfmt.Prepare, 10, 10, "ac")); m.Blocks(Lock{Key: "c", Write: true}) {
		t.Fatal("a transaction in doubt blocks a key that is not its own")
	}
}

// expectNext requires that a request calls those who were born at the times given, and no others.
func (m *tally) expectNext(q txnfmt.Request, born ...uint64) {
	m.t.Helper()
	next := m.expect(txnfmt.OK, q).Next
	if !slices.EqualFunc(next, born, func(w txnfmt.Waiter, born uint64) bool { return w.Born == born && w.Host == 100+born }) {
		m.t.Fatalf("operation %d of transaction %d calls %v, want %v", q.Op, q.Born, next, born)
	}
}

func TestWhoeverFreesALockIsToldWhoseTurnItIs(t *testing.T) {
	m := newTally(t)
	m.expect(txnfmt.OK, about(txnfmt.Prepare, 5, 5, "ab"))
	m.expect(txnfmt.Queued, about(txnfmt.Prepare, 8, 8, "ab"))
	m.expect(txnfmt.Queued, about(txnfmt.Prepare, 7, 7, "b"))
	m.expect(txnfmt.Queued, about(txnfmt.Prepare, 6, 6, "a"))
	m.expectNext(about(txnfmt.Yield, 5, 5, "ab"), 5)
	m.expectNext(about(txnfmt.Prepare, 5, 9, "ab"))
	m.expectNext(about(txnfmt.Commit, 5, 9, "ab"), 6, 7)
	m.expectNext(about(txnfmt.Run, 6, 10, "a"))
	m.expectNext(about(txnfmt.Abort, 7, 7, "b"), 8)
}

func TestWritesThatDoNotWaitForEachOtherAreCalledOnce(t *testing.T) {
	const writes = 100
	m := newTally(t)
	m.expect(txnfmt.OK, about(txnfmt.Prepare, 1, 1, "a"))
	for born := range uint64(writes) {
		m.apply(about(txnfmt.Run, 2+born, 2, "a"))
	}
	m.expect(txnfmt.Queued, about(txnfmt.Prepare, 2+writes, 2, "a"))
	calls := len(m.apply(about(txnfmt.Commit, 1, 1, "a")).Next)
	for born := range uint64(writes) {
		calls += len(m.apply(about(txnfmt.Run, 2+born, 3, "a")).Next)
	}
	if calls != writes+1 || m.counts["a"] != writes+1 {
		t.Fatalf("%d waiters were called %d times, and the count is %d", writes+1, calls, m.counts["a"])
	}
}

func TestPlacesInQueuesLeaveRoomForVotes(t *testing.T) {
	m, born := newTally(t), uint64(0)
	reserve := func(key string) txnfmt.Request {
		born++
		q := about(txnfmt.Reserve, born, born, "a")
		q.Proposal.Parts[0].Key = key
		return q
	}
	for size := 4 << 20; size > 0; size /= 2 {
		for key := strings.Repeat("a", size); m.apply(reserve(key)).Status != txnfmt.Blocked; {
		}
	}
	born++
	if reply := m.apply(about(txnfmt.Prepare, born, born, "z")); reply.Status != txnfmt.OK {
		t.Fatalf("a transaction on a free key has status %d", reply.Status)
	}
	m.apply(about(txnfmt.Abort, 1, 1, "a"))
	if reply := m.apply(reserve("b")); reply.Status != txnfmt.OK {
		t.Fatalf("a place that was given up has left no room: the status is %d", reply.Status)
	}
}

func TestAReservationKeepsYoungerWritersOut(t *testing.T) {
	m := newTally(t)
	reservation := func(op txnfmt.Op) txnfmt.Request {
		q := about(op, 5, 5, "a")
		q.ID = q.Reservation()
		return q
	}
	m.expect(txnfmt.OK, reservation(txnfmt.Reserve))
	m.expect(txnfmt.Queued, about(txnfmt.Prepare, 6, 6, "a"))
	if !m.Blocks(Lock{Key: "a", Write: true}) || m.Blocks(Lock{Key: "a"}) || m.counts["a"] != 0 {
		t.Fatal("a reservation must hold up writes, and do nothing else")
	}
	m.expectNext(about(txnfmt.Run, 5, 7, "a"))
	m.expectNext(reservation(txnfmt.Abort), 6)
}

func TestARetryCountsOnceOrIsToldThatItMayHave(t *testing.T) {
	m, caller := newTally(t), txnfmt.Caller{Client: 1, Seq: 1}
	m.expect(txnfmt.OK, by(caller, about(txnfmt.Prepare, 1, 1, "a")))
	m.expect(txnfmt.Blocked, by(caller, about(txnfmt.Refuse, 2, 2, "b")))
	commit := about(txnfmt.Commit, 1, 1, "a")
	commit.Results = []txnfmt.Result{{Data: []byte("first")}}
	m.expect(txnfmt.OK, commit)
	if reply := m.expect(txnfmt.Repeated, by(caller, about(txnfmt.Run, 2, 3, "a"))); string(reply.Results[0].Data) != "first" {
		t.Fatalf("the retry got %v", reply.Results)
	}
	m.expect(txnfmt.OK, by(txnfmt.Caller{Client: 1, Seq: 2, Floor: 2}, about(txnfmt.Run, 3, 3, "a")))
	m.expect(txnfmt.Expired, by(caller, about(txnfmt.Run, 4, 4, "a")))
	for client := range uint64(maxClients) {
		m.apply(by(txnfmt.Caller{Client: 2 + client, Seq: 1, Since: m.index}, about(txnfmt.Run, 5, 5, "b")))
	}
	m.expect(txnfmt.Expired, by(txnfmt.Caller{Client: 1, Seq: 2, Floor: 2}, about(txnfmt.Run, 6, 6, "a")))
	if m.counts["a"] != 2 || m.counts["b"] != maxClients || len(m.clients) != maxClients {
		t.Fatalf("the counts are %v, with %d clients", m.counts, len(m.clients))
	}
}

func TestABusyShardStoresFewPairsAndLeavesNone(t *testing.T) {
	const txns, behind = 6000, 8
	m, r := newTally(t), rand.New(rand.NewPCG(1, 2))
	for i := uint64(1); i <= txns+2*behind; i++ {
		for step, op := range []txnfmt.Op{txnfmt.Prepare, txnfmt.Commit, txnfmt.Forget} {
			if n := i - uint64(step*behind); n >= 1 && n <= txns {
				q := about(op, n, n, string(rune('a'+n%26)))
				if op == txnfmt.Prepare {
					q = by(txnfmt.Caller{Client: 1 + n%3, Seq: n, Floor: n - min(n, 2*behind)}, q)
				}
				if reply := m.apply(q); reply.Status != txnfmt.OK {
					t.Fatalf("operation %d of transaction %d has status %d", op, n, reply.Status)
				}
			}
		}
		if n := r.IntN(100); n == 0 {
			m.reopen()
		} else if n < 12 {
			m.save()
		}
	}
	m.reopen()
	receipts := 0
	for range m.Pairs() {
		receipts++
	}
	if len(m.disk) != receipts || !m.Idle() || m.writes > txns/2 {
		t.Fatalf("%d writes have left %d pairs, for %d receipts", m.writes, len(m.disk), receipts)
	}
}

func FuzzApply(f *testing.F) {
	for op := range txnfmt.Votes + 1 {
		q := about(op, 1, 1, "ab")
		f.Add(q.Append(nil))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m := newTally(t)
		m.expect(txnfmt.OK, about(txnfmt.Hold, 1, 1, "ab"))
		request := append(txnfmt.Begin(0), data...)
		if _, err := m.Apply(m, request, shard.Stamp{Number: 2}); err != nil {
			t.Fatal(err)
		}
		m.Query(m, request)
		m.reopen()
	})
}
