package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// Do runs a transaction, on any keys. Leave its ID zero, unless retries must also be
// recognised across this program's restarts.
func (c *Client) Do(ctx context.Context, txn ops.Txn) (ops.Outcome, error) {
	slot, _, err := txn.FirstSlot()
	if err != nil {
		return ops.Outcome{}, err
	}
	bytes := apiconv.TxnBytes(&txn)
	if bytes > apiconv.MaxRequestBytes {
		return ops.Outcome{}, ops.ErrTxnTooLarge
	}
	ctx, cancel := c.bound(ctx)
	defer cancel()
	if err := c.routes.ensure(ctx); err != nil {
		return ops.Outcome{}, err
	}
	// Giving up early on a large write would only have it replicated twice.
	attemptTimeout := remote.FirstAttempt + time.Duration(bytes>>20)*2*time.Second
	for attempt := 0; ; attempt++ {
		r := &request{client: c, txn: txn, bytes: bytes, writes: txn.Writes(), attemptTimeout: attemptTimeout}
		outcome, err := r.run(ctx, ops.SlotKey(slot))
		if errors.Is(err, errRecovered) && !r.unknown {
			continue
		}
		// This refusal is recorded like any result, so only a new request gets past it.
		if !errors.Is(err, ops.ErrOverloaded) || txn.ID != (shard.RequestID{}) || remote.Pause(ctx, attempt) != nil {
			return outcome, err
		}
	}
}

func (r *request) run(ctx context.Context, key string) (_ ops.Outcome, err error) {
	c, txn := r.client, &r.txn
	if r.writes {
		r.cluster = c.links.cluster.Load()
	}
	if r.writes && txn.ID == (shard.RequestID{}) {
		r.session = c.sessions.of(sessionKey{r.cluster, c.routes.Map().Find(key).Shard})
		if r.since, err = c.recentIndex(ctx, r.session, firstKey(txn)); err != nil {
			return ops.Outcome{}, err
		}
		r.openWrite = r.session.begin()
		defer r.session.end(r.openWrite)
	}
	if err := c.router.Do(ctx, key, r.send); err != nil {
		if r.unknown && !errors.Is(err, shard.ErrOutcomeUnknown) {
			err = fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, err)
		}
		return ops.Outcome{}, remote.TimedOut(err, r.lastErr)
	}
	return r.outcome, r.refusal
}

// firstKey is in the shard that recognises the transaction's retries.
func firstKey(txn *ops.Txn) []byte {
	if len(txn.Guards) > 0 {
		return txn.Guards[0].Key
	}
	return txn.Ops[0].Key
}

// recentIndex reads when the session has no recent index. A write with an old
// one would be refused, and if that refusal were lost, nobody could tell it
// from a write that ran and was forgotten.
func (c *Client) recentIndex(ctx context.Context, s *session, key []byte) (position, error) {
	if at, ok := s.recent(); ok {
		return at, nil
	}
	outcome, err := c.Do(ctx, ops.Txn{Ops: []ops.Op{{Kind: ops.Stat, Key: key}}})
	at := position{outcome.Shard, outcome.Index}
	if err == nil {
		s.learn(at)
	}
	return at, err
}

// A request is one transaction through all its attempts.
type request struct {
	client         *Client
	txn            ops.Txn
	bytes          int
	writes         bool
	attemptTimeout time.Duration

	cluster   uint64   // in which a write began
	session   *session // nil unless the client names the write
	openWrite openWrite
	since     position
	unknown   bool  // some attempt may have taken effect
	lastErr   error // why a host last gave the request up

	outcome ops.Outcome
	refusal error
}

// send is a [router.Send]. A refusal is a success to the router: it is the
// recorded result, and settles what earlier attempts left unknown.
func (r *request) send(ctx context.Context, to router.Target) error {
	for attempt := 0; ; attempt++ {
		reply, sent, err := r.client.links.ask(ctx, r.cluster, to.Host, r.call(), r.bytes, &r.attemptTimeout)
		failure, failed := errors.AsType[apiconv.RemoteError](err)
		if reply == nil {
			r.unknown = r.unknown || sent && r.writes
			if failed && failure.Temporary() {
				return fmt.Errorf("%w: %w", router.ErrTryAnother, err)
			}
			return err
		}
		if !failed {
			r.outcome = apiconv.OutcomeFromProto(reply.GetTxn())
			if len(r.outcome.Results) != len(r.txn.Ops) {
				r.unknown = r.writes
				return errors.New("the host's answer does not match the transaction")
			}
			r.learn(to, reply)
			return nil
		}
		at := position{shard.ID(failure.Proto.GetShard()), failure.Proto.GetIndex()}
		if _, refused := errors.AsType[ops.Refusal](err); refused {
			r.outcome, r.refusal = ops.Outcome{Shard: at.shard, Index: at.index}, err
			r.learn(to, reply)
			return nil
		}
		reason := failure.Proto.GetReason()
		if reason == pb.Reason_REASON_EXPIRED && r.session != nil && !r.unknown {
			// No attempt has run, so the write can start afresh.
			r.since = at
			r.session.learn(at)
		} else {
			r.unknown = r.unknown || r.writes && failure.Proto.GetOutcomeUnknown()
			r.lastErr = err
			if reason == pb.Reason_REASON_UNAVAILABLE {
				return fmt.Errorf("%w: %w", router.ErrTryAnother, err)
			}
			// Another host would only forward to the same busy leader.
			if reason != pb.Reason_REASON_BUSY {
				return err
			}
		}
		if stopped := remote.Pause(ctx, attempt); stopped != nil {
			return fmt.Errorf("%w: %s", stopped, failure.Proto.GetMessage())
		}
	}
}

// call builds a new message for each attempt, since an abandoned one may still
// be on its way out.
func (r *request) call() *pb.Call {
	req := apiconv.TxnToProto(&r.txn)
	if id := r.txn.ID; id != (shard.RequestID{}) {
		req.Id = &pb.RequestId{Client: id.Client, Seq: id.Seq, Floor: id.Floor, Since: id.Since, Shard: uint64(r.txn.SinceShard)}
	} else if s := r.session; s != nil {
		req.Id = &pb.RequestId{Client: s.id, Seq: r.openWrite.seq, Floor: s.floor(), Since: r.since.index, Shard: uint64(r.since.shard)}
	}
	return &pb.Call{Request: &pb.Call_Txn{Txn: req}}
}

func (r *request) learn(to router.Target, reply *pb.Reply) {
	if r.session != nil {
		r.session.learn(position{r.outcome.Shard, r.outcome.Index})
	}
	// A host that knows no leader has perhaps lost its replica.
	leader := shard.HostID(reply.GetLeader())
	if leader != to.Host && r.outcome.Shard == to.Shard && (leader != 0 || !slices.Contains(to.Hosts, to.Host)) {
		r.client.router.SetLeader(to.Shard, leader)
	}
}
