package client_test

import (
	"testing"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

func TestExpectVersionZeroRequiresAnAbsentKey(t *testing.T) {
	f := newFakeCluster(t, 7)
	c, done := f.client(), make(chan error)
	for _, version := range []uint64{0, 5} {
		go func() {
			_, err := c.PutWith(t.Context(), keyIn1, nil, client.PutOptions{ExpectVersion: &version})
			done <- err
		}()
		w := f.next()
		txn := apiconv.TxnFromProto(w.batch.GetCalls()[0].GetTxn())
		if g := txn.Guards; len(g) != 1 || g[0].Test != ops.HasVersion || g[0].N != version {
			t.Errorf("version %d gave the guards %+v", version, g)
		}
		w.succeed(1)
		succeeds(t, done)
	}
}
