package campaign

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect/v2"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
	"github.com/rafthost/raft-host/shard"
)

const (
	// Clients act together, a few times on each beat. That costs little and still
	// has operations overlap, and faults are timed to fall among them.
	beat       = 150 * time.Millisecond
	opsPerBeat = 2

	liveKeys = 8
	// A key makes way for a new one after so many operations or unknown outcomes,
	// since each of the latter can double the checker's work.
	opsPerKey, unknownsPerKey = 600, 5
)

// The short time-out gives unknown outcomes, and the long one has a write retried
// through a whole fault.
var timeouts = []time.Duration{200 * time.Millisecond, time.Second, time.Second, 10 * time.Second}

// A door is a way into the cluster.
type door func(context.Context, ops.Txn) (ops.Outcome, error)

// oneHost makes single attempts on one host. Unlike the Go client it keeps asking
// a leader that is cut off, which is where a stale answer would come from.
func oneHost(t *testing.T, h *harness.Host) door {
	pool, err := remote.NewPool([]string{h.API}, "", nil)
	must(t, err)
	t.Cleanup(pool.Close)
	api := rafthostv1connect.NewKVServiceClient(pool.Client(h.API))
	return func(ctx context.Context, txn ops.Txn) (ops.Outcome, error) {
		res, err := api.Txn(ctx, apiconv.TxnToProto(&txn))
		if err == nil {
			return apiconv.OutcomeFromProto(res), nil
		}
		failure := apiconv.FromConnect(h.API, err)
		// Only the host's own verdict, which comes as a detail, can deny an effect.
		if c, ok := errors.AsType[*connect.Error](err); !ok || len(c.Details()) == 0 {
			failure.Proto.OutcomeUnknown = true
		}
		return ops.Outcome{}, failure
	}
}

// A key is one that clients are using.
type key struct {
	name           string
	uses, unknowns atomic.Int64
	// version is one that a recent reply gave.
	version atomic.Uint64
}

// A workload is the clients of one round.
type workload struct {
	*history
	t           *testing.T
	seed        uint64
	consistency ops.Consistency

	keysMu sync.Mutex
	prefix string
	live   [liveKeys]*key
	made   int
}

func (w *workload) key(i int) *key {
	w.keysMu.Lock()
	defer w.keysMu.Unlock()
	k := &w.live[i%liveKeys]
	if *k == nil || (*k).uses.Load() >= opsPerKey || (*k).unknowns.Load() >= unknownsPerKey {
		w.made++
		*k = &key{name: fmt.Sprintf("%s%d/%d", w.prefix, w.seed, w.made)}
	}
	return *k
}

// usePrefix has the clients go on with new keys.
func (w *workload) usePrefix(prefix string) {
	w.keysMu.Lock()
	defer w.keysMu.Unlock()
	w.prefix, w.live = prefix, [liveKeys]*key{}
}

// awaitBeat returns the number of the next beat, once it has come.
func (w *workload) awaitBeat() int {
	next := int(time.Since(w.start)/beat) + 1
	time.Sleep(time.Until(w.start.Add(time.Duration(next) * beat)))
	return next
}

// run is one client. It finishes its last operation after ctx ends.
func (w *workload) run(ctx context.Context, client int, via door) {
	random := rand.New(rand.NewPCG(w.seed, uint64(client)))
	answered := true
	for ctx.Err() == nil {
		k := w.key(w.awaitBeat()*3 + random.IntN(3))
		for range opsPerBeat {
			in := request{verb: read, key: k.name}
			// A write to a host that is down would only add an unknown outcome.
			switch dice := random.IntN(20); {
			case !answered || dice < 9:
			case dice < 14:
				in.verb, in.n, in.ifVersion = swap, random.Int64N(1e12), k.version.Load()
			case dice < 19:
				in.verb, in.n = increment, 1+random.Int64N(1000)
			default:
				in.verb = remove
			}
			out, err := w.do(client, via, in, timeouts[random.IntN(len(timeouts))])
			if k.uses.Add(1); out.unknown {
				k.unknowns.Add(1)
			}
			if answered = err == nil; !answered {
				break
			}
			k.version.Store(out.version)
		}
	}
}

// do records one operation. One that certainly had no effect is left out of the
// history, so the checker objects if it had one after all.
func (w *workload) do(client int, via door, in request, timeout time.Duration) (reply, error) {
	ctx, cancel := context.WithTimeout(w.t.Context(), timeout)
	defer cancel()
	began := w.now()
	outcome, err := via(ctx, w.txn(in))
	var out reply
	if guard, ok := errors.AsType[*ops.GuardError](err); ok {
		out, err = reply{refused: true, version: guard.Version}, nil
	} else if err == nil {
		out = w.reply(in, outcome.Results[0])
	} else if _, refused := errors.AsType[ops.Refusal](err); refused {
		w.t.Errorf("%v: %v", in, err)
	}
	switch {
	case err == nil:
		w.add(client, began, in, out)
		w.count(string(in.verb))
	case in.verb != read && errors.Is(err, shard.ErrOutcomeUnknown):
		out.unknown = true
		w.add(client, began, in, out)
		w.count(unknownWrites)
	default:
		w.count(failures)
	}
	return out, err
}

func (w *workload) txn(in request) ops.Txn {
	key := []byte(in.key)
	switch in.verb {
	case swap:
		return ops.Txn{
			Guards: []ops.Guard{{Key: key, N: in.ifVersion}},
			Ops:    []ops.Op{{Kind: ops.Put, Key: key, Value: strconv.AppendInt(nil, in.n, 10)}},
		}
	case increment:
		return ops.Txn{Ops: []ops.Op{{Kind: ops.Increment, Key: key, N: in.n}}}
	case remove:
		return ops.Txn{Ops: []ops.Op{{Kind: ops.Delete, Key: key}}}
	}
	return ops.Txn{Ops: []ops.Op{{Kind: ops.Get, Key: key}}, Consistency: w.consistency}
}

func (w *workload) reply(in request, r ops.Result) reply {
	out := reply{version: r.Version, refused: in.verb == remove && !r.Found}
	if in.verb == increment {
		out.value = r.N
	} else if in.verb == read && r.Found {
		var err error
		if out.value, err = strconv.ParseInt(string(r.Value), 10, 64); err != nil {
			w.t.Errorf("%v: %v", in, err)
		}
	}
	return out
}
