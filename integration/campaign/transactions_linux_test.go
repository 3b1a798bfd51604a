package campaign

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/internal/testing/txncheck"
	"github.com/rafthost/raft-host/kv/ops"
)

// exportGap is the time between two exports of one instant.
const exportGap = 5 * time.Second

// An export needs every shard at once, which overlapping faults seldom allow within the short time-out.
var exportTimeouts = []string{"20s", "3s"}

func (r *round) within(via door, timeout time.Duration) txncheck.Do {
	return func(txn ops.Txn) (ops.Outcome, error) {
		ctx, cancel := context.WithTimeout(r.t.Context(), timeout)
		defer cancel()
		if r.consistency == ops.Stale && !txn.Writes() {
			txn.Consistency = ops.Stale
		}
		return via(ctx, txn)
	}
}

// transact is one client of transactions across shards.
func (r *round) transact(ctx context.Context, client int, via door) {
	random := rand.New(rand.NewPCG(r.seed, uint64(300+client)))
	for ctx.Err() == nil {
		r.awaitBeat()
		for range opsPerBeat {
			if r.serial.Step(random, r.within(via, timeouts[random.IntN(len(timeouts))])) != nil {
				r.count(failures)
				break
			}
			r.count(transactions)
		}
	}
}

// export has the checker treat each export of one instant as a transaction that reads every key.
func (r *round) export(ctx context.Context) {
	for i := 0; backoff.Sleep(ctx, exportGap); i++ {
		if r.serial.Observe(func() (map[string]string, error) { return r.exported(exportTimeouts[i%len(exportTimeouts)]) }) == nil {
			r.count(exports)
		}
	}
}

func (r *round) exported(timeout string) (map[string]string, error) {
	result := r.cluster.Run("export", "--instant", "--prefix", txncheck.Prefix, "--timeout", timeout)
	if result.Status != 0 {
		return nil, errors.New(result.Stderr)
	}
	values := map[string]string{}
	for line := range strings.Lines(result.Stdout) {
		var e struct{ Key, Value string }
		if err := json.Unmarshal([]byte(line), &e); err != nil {
			r.t.Errorf("the export has the line %q: %v", line, err)
		}
		values[e.Key] = e.Value
	}
	return values, nil
}

// checkTransactions follows the recovery.
func (r *round) checkTransactions() error {
	if err := r.serial.ReadLast(r.within(r.cluster.Client().Do, harness.Patience)); err != nil {
		return err
	}
	if err := r.serial.Check(); err != nil {
		return errors.Join(errNotSerializable, err)
	}
	return nil
}

var errNotSerializable = errors.New("the transactions are not strictly serializable")
