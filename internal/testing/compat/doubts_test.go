package compat

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// doubtfulAmount is what each part of a transaction in doubt adds to a new key.
const doubtfulAmount = 30

// doubts are how far the callers of some transactions of two parts came before they died.
var doubts = []struct {
	name string
	// votes and commits count the parts that have come so far.
	votes, commits int
}{
	{"first", 2, 0},
	{"voted", 2, 0},
	{"voted again", 2, 0},
	{"half voted", 1, 0},
	{"half committed", 2, 1},
}

// A side is one of the two shards of the transactions in doubt.
type side struct {
	kind string
	// prefix begins the side's keys, and route finds their shard.
	prefix, route string
}

func storeSide(tag string) side {
	return side{kv.Kind, "doubt/" + tag, ops.SlotKey(ops.Slot([]byte(tag)))}
}

var (
	storeSides  = [2]side{storeSide("{b}"), storeSide("{a}")}
	ledgerSides = [2]side{{ledger.Name(), "b/", "b/"}, {ledger.Name(), "y/", "y/"}}
)

func (w *world) part(s side, index int, key string) txnfmt.Part {
	if s.kind == kv.Kind { // an increment, as kv/codec.go describes it
		command := binary.AppendVarint([]byte{1, 0, 0, 0, 0, 1, byte(ops.Increment), 0, 0, 0, 0}, doubtfulAmount)
		return txnfmt.Part{Index: index, Key: s.route, Command: append(txnfmt.AppendBytes(append(command, 0), key), 0)}
	}
	command, err := ledger.EncodeCommand(deposit{Key: key, Amount: doubtfulAmount})
	w.must(err)
	return txnfmt.Part{Index: index, Key: key, Command: command}
}

// request makes one step of the transaction that has a name, at one of its sides.
func (w *world) request(op txnfmt.Op, born uint64, sides [2]side, index int, name string) txnfmt.Request {
	parts := []txnfmt.Part{w.part(sides[0], 0, sides[0].prefix+name), w.part(sides[1], 1, sides[1].prefix+name)}
	q := txnfmt.Request{
		Op: op, Attempt: txnfmt.Attempt{ID: txnfmt.ID{Born: born, Nonce: 1}, Time: born}, First: parts[index].Key, Last: parts[index].Key,
		Proposal: &txnfmt.Proposal{Parts: parts[index : index+1], Total: 2, Home: parts[0].Key, ResultBytes: 1 << 10},
	}
	if index == 0 {
		q.Proposal.Keys = []string{parts[0].Key, parts[1].Key}
	}
	return q
}

// send has a side apply some requests as one command, and requires one status of them all.
func (w *world) send(to side, want txnfmt.Status, requests ...txnfmt.Request) {
	w.t.Helper()
	command := txnfmt.Begin(0)
	for _, q := range requests {
		command = q.Append(command)
	}
	c := w.hosts["b"].cluster
	result, err := c.Host().Shard(w.shardOf(to)).Write(w.ctx, command)
	w.must(err)
	in := txnfmt.NewReader(result)
	for _, q := range requests {
		if got := in.Reply().Status; got != want || in.Err() != nil {
			w.t.Fatalf("request %d on %q of %s has status %d, want %d: %v", q.Op, q.First, to.kind, got, want, in.Err())
		}
	}
}

func (w *world) shardOf(s side) shard.ID {
	return w.hosts["b"].cluster.Keys(s.kind).Map().Find(s.route).Shard
}

// leaveInDoubt plays the callers of the doubts. It returns each of their keys, and whether its
// transaction must commit. The first vote gets a pair of its own, and the others arrive together
// so that they begin a page of the journal.
func (w *world) leaveInDoubt(sides [2]side, round string) (commits map[string]bool) {
	commits = map[string]bool{}
	born := uint64(time.Now().UnixMicro())
	var votes [2][]txnfmt.Request
	var ends []txnfmt.Request
	for i, d := range doubts {
		name := fmt.Sprintf("%s/%s", round, d.name)
		for index, s := range sides {
			if commits[s.prefix+name] = d.votes == len(sides); index < d.votes {
				votes[index] = append(votes[index], w.request(txnfmt.Prepare, born+uint64(i), sides, index, name))
			}
		}
		if d.commits > 0 {
			ends = append(ends, w.request(txnfmt.Commit, born+uint64(i), sides, 1, name))
		}
	}
	for index, s := range sides {
		w.send(s, txnfmt.OK, votes[index][0])
		w.send(s, txnfmt.OK, votes[index][1:]...)
	}
	w.send(sides[1], txnfmt.OK, ends...)
	return commits
}

// echo is a state machine that only notes the effects that it commits.
type echo struct{ committed [][]byte }

func (*echo) Keys() router.Range { return router.Range{} }

func (*echo) Prepare(part multishard.Part, _ bool, _ shard.Stamp) (multishard.Prepared, error) {
	return multishard.Prepared{Locks: []multishard.Lock{{Key: part.Key, Write: true}}, Effect: []byte("effect on " + part.Key)}, nil
}

func (e *echo) Commit(effects [][]byte, _ shard.Stamp) error {
	e.committed = append(e.committed, effects...)
	return nil
}

func (w *world) applyTo(p *multishard.Participant, op txnfmt.Op) (committed [][]byte) {
	q, m := w.request(op, 1, ledgerSides, 0, "marshalled"), new(echo)
	_, err := p.Apply(m, q.Append(txnfmt.Begin(0)), shard.Stamp{Index: 1, Number: 1})
	w.must(err)
	return m.committed
}

// marshalVote returns what a state machine in memory has in its snapshot after a vote.
func (w *world) marshalVote() []byte {
	var p multishard.Participant
	w.applyTo(&p, txnfmt.Prepare)
	data, err := p.MarshalBinary()
	w.must(err)
	return data
}

func (w *world) checkMarshalledVote(data []byte) {
	var p multishard.Participant
	if w.must(p.UnmarshalBinary(data)); !p.Blocks(multishard.Lock{Key: "b/marshalled"}) {
		w.t.Error("a marshalled participant has lost its lock")
	}
	wantEqual(w, "the effects of a marshalled participant", w.applyTo(&p, txnfmt.Commit), [][]byte{[]byte("effect on b/marshalled")})
}
