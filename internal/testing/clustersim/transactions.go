package clustersim

import (
	"bytes"
	"errors"
	"io"
	"time"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/internal/testing/swarm"
	"github.com/rafthost/raft-host/internal/testing/txncheck"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// transactors is how many clients run the workload of package txncheck.
const transactors = 3

func isOfTransactions(e ops.Entry) bool { return bytes.HasPrefix(e.Key, []byte(txncheck.Prefix)) }

func (c *client) transact() {
	for sleep(c.storm, upTo(c.r, 2*c.requestGap)) {
		_ = c.serial.Step(c.r, c.retrying) // the history has recorded it
	}
}

// retrying makes half of its writes under an ID, and retries those through other hosts. Some
// attempts outlast a fault, so that their requests arrive late.
func (c *client) retrying(txn ops.Txn) (outcome ops.Outcome, err error) {
	attempts, unknown := swarm.Pick(c.r, 1, 4), false
	if c.id.Seq++; attempts > 1 {
		c.id.Floor = c.id.Seq
		txn.ID = c.id
	}
	err = shard.ErrClosed
	for p := c.anyProcess(c.r); attempts > 0 && p != nil; attempts, p = attempts-1, c.anyProcess(c.r) {
		actor{c.world, c.r, p}.passSoon(transactionBegun)
		ctx, cancel := p.within(c.running, swarm.Pick(c.r, 3*c.latency, time.Second, 8*time.Second))
		outcome, err = p.store.Do(ctx, txn)
		if cancel(); err == nil || errors.Is(err, ops.ErrGuard) {
			if unknown {
				c.reach(transactionRetried)
			}
			return outcome, err
		}
		unknown = unknown || errors.Is(err, shard.ErrOutcomeUnknown)
	}
	if unknown {
		err = errors.Join(shard.ErrOutcomeUnknown, err)
	}
	return outcome, err
}

// backUp takes backups, each of which must show the keys as a transaction could have read them.
func (c *client) backUp() {
	for sleep(c.storm, upTo(c.r, stormTime/2)) {
		if p := c.anyProcess(c.r); p != nil {
			c.checkBackup(p)
		}
	}
}

func (c *client) checkBackup(p *process) {
	if c.serial.Observe(func() (map[string]string, error) { return c.capture(p) }) == nil {
		c.reach(backupTaken)
	}
}

func (c *client) capture(p *process) (map[string]string, error) {
	ctx, cancel := p.within(c.running, 3*time.Second)
	defer cancel()
	taken, err := p.store.Capture(ctx)
	if err != nil {
		return nil, err
	}
	defer taken.Close()
	values := map[string]string{}
	for _, id := range taken.Shards() {
		var dump bytes.Buffer
		if _, err := taken.Dump(ctx, id, &dump); err != nil {
			return nil, err
		}
		if err := readValues(&dump, values); err != nil {
			c.failf("serializability: a backup cannot be read: %w", err)
		}
	}
	return values, nil
}

func readValues(dump io.Reader, values map[string]string) error {
	return kv.ReadDumpEntries(dump, func(e ops.Entry) error {
		values[string(e.Key)] = string(e.Value)
		return nil
	})
}

// readLast returns nil once no lock is left in the way of reading all the transactions' keys.
func (c *client) readLast() error {
	p := c.anyProcess(c.r)
	if p.host.Level() < 2 {
		return nil
	}
	ctx, cancel := p.within(c.running, 5*time.Second)
	defer cancel()
	return c.serial.ReadLast(func(txn ops.Txn) (ops.Outcome, error) { return p.store.Do(ctx, txn) })
}

var transactionSteps = map[txnfmt.Op]step{txnfmt.Prepare: voteReached, txnfmt.Upgrade: voteReached, txnfmt.Commit: commitReached, txnfmt.Inquire: inquiryReached}

// passTransactions passes the steps of the requests in a command.
func (p *process) passTransactions(command []byte) {
	for in := txnfmt.NewReader(command); in.More(); {
		if s, ok := transactionSteps[in.Request().Op]; ok {
			p.pass(s)
		}
	}
}
