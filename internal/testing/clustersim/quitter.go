package clustersim

import (
	"encoding/binary"
	"time"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/internal/testing/txncheck"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// quitTransfers coordinates transfers by hand, as a host would that is slow and then dies. A fault
// seldom leaves a transaction committed in one shard and locked in another, since the commits go together.
func (c *client) quitTransfers() {
	for sleep(c.storm, upTo(c.r, stormTime/4)) {
		if p := c.anyProcess(c.r); p != nil && p.host.Level() >= 2 {
			c.quitTransfer(p)
		}
	}
}

func (c *client) quitTransfer(p *process) {
	routes := p.cluster.Keys(kv.Kind).Map()
	if routes == nil {
		return
	}
	accounts := txncheck.TwoAccounts(c.r)
	keys := []string{ops.SlotKey(ops.Slot(accounts[0])), ops.SlotKey(ops.Slot(accounts[1]))}
	owners := []shard.ID{routes.Find(keys[0]).Shard, routes.Find(keys[1]).Shard}
	if owners[0] == owners[1] {
		return
	}
	ctx, cancel := p.within(c.storm, 4*time.Second)
	defer cancel()
	now := uint64(time.Now().UnixMicro())
	attempt := txnfmt.Attempt{ID: txnfmt.ID{Born: now, Nonce: c.r.Uint64() | 1}, Time: now}
	send := func(op txnfmt.Op, part int) bool {
		q := txnfmt.Request{Op: op, Attempt: attempt, First: keys[part], Last: keys[part], Proposal: &txnfmt.Proposal{
			Parts: []txnfmt.Part{{Index: part, Key: keys[part], Command: increment(accounts[part], int64(2*part-1))}},
			Total: 2, Home: keys[0], Keys: [][]string{keys, nil}[part], ResultBytes: 1 << 10,
		}}
		result, err := p.host.Shard(owners[part]).Write(ctx, q.Append(txnfmt.Begin(0)))
		in := txnfmt.NewReader(result)
		return err == nil && in.Reply().Status == txnfmt.OK
	}
	order := c.r.Perm(2)
	// The second request for a vote may come after the first shard has asked for it.
	if !send(txnfmt.Prepare, order[0]) || c.r.IntN(3) == 0 && !sleep(ctx, upTo(c.r, 3*time.Second)) ||
		!send(txnfmt.Prepare, order[1]) || !send(txnfmt.Commit, order[1]) {
		return
	}
	c.reach(halfCommitted)
	switch c.r.IntN(4) {
	case 0:
		c.checkBackup(p)
	case 1:
		_, _ = p.store.Split(ctx, ops.Slot(accounts[order[0]])) // a shard may start there already
	}
}

// increment is the store's command, which kv/codec.go describes.
func increment(key []byte, n int64) []byte {
	command := []byte{1, 0, 0, 0, 0, 1, byte(ops.Increment), 0, 0, 0, 0}
	return append(txnfmt.AppendBytes(append(binary.AppendVarint(command, n), 0), key), 0)
}
