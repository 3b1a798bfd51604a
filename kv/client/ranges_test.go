package client_test

import (
	"errors"
	"testing"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

func TestAHostOfTheFirstReleaseIsNeverTakenToHaveHonouredABound(t *testing.T) {
	ctx, c := t.Context(), newFakeCluster(t, 7).client()
	_, reverseErr := c.Scan(ctx, ops.Scan{Reverse: true})
	_, countErr := c.Count(ctx, ops.Range{})
	_, deleteErr := c.DeleteRange(ctx, ops.Range{End: keyIn1})
	for i, err := range []error{reverseErr, countErr, deleteErr} {
		if !errors.Is(err, shard.ErrNeedsUpgrade) || errors.Is(err, shard.ErrOutcomeUnknown) {
			t.Errorf("request %d got %v", i, err)
		}
	}
}
