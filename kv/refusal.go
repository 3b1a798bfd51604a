package kv

import (
	"context"
	"errors"
	"slices"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
)

// A shard that refuses its part takes no locks. That is enough for a guard, which fails the
// transaction whatever other shards hold. But an operation fails only at an instant at which all
// the guards hold, and its shard cannot see the guards of others.

// inOneRound is transact for parts that do not depend on each other.
func (p *spread) inOneRound(ctx context.Context, parts []multishard.Part) (ops.Outcome, [][]byte, error) {
	t, unsure := multishard.Transaction{Parts: parts}, false
	if len(p.txn.Guards) > 0 && p.txn.Writes() {
		t.Provisional = func(replies [][]byte) bool {
			unsure = !slices.ContainsFunc(replies, standsAlone)
			return unsure
		}
	}
	for {
		unsure = false
		if outcome, replies, err := p.transact(ctx, t); !unsure {
			return outcome, replies, err
		}
		if outcome, err := p.failureUnderLocks(ctx); err != nil {
			return outcome, nil, err
		}
	}
}

// standsAlone reports whether a reply is a refusal by a guard or by a limit.
func standsAlone(reply []byte) bool {
	if reply == nil {
		return false
	}
	_, err := replyOf(reply, nil)
	return errors.Is(err, ops.ErrGuard) || errors.Is(err, ops.ErrTxnTooLarge) || errors.Is(err, ops.ErrOverloaded)
}

// failureUnderLocks runs the transaction with all its keys locked, and returns nil if it would
// succeed. It never commits, since a retry expects the replies of one round.
func (p *spread) failureUnderLocks(ctx context.Context) (ops.Outcome, error) {
	fetches, succeeds := p.fetches(), false
	parts, err := p.partsOfFetches(fetches)
	if err != nil {
		return ops.Outcome{}, err
	}
	outcome, _, err := p.transact(ctx, multishard.Transaction{Parts: parts, Then: func(fetched [][]byte) (commands [][]byte) {
		if commands, succeeds = p.stores(fetches, fetched); succeeds {
			return nil
		}
		return commands
	}})
	if succeeds {
		return outcome, nil
	}
	return outcome, err
}
