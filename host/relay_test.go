package host_test

import (
	"context"
	"encoding/binary"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

func TestAHostCutOffFromTheLeaderAloneIsServedThroughAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		c := hosttest.New(t, hosttest.Config{Machines: map[string]shard.Factory{
			"counter": func(shard.Info) (shard.StateMachine, error) { return new(counter), nil },
		}})
		must(t, c.Host("a").Create(ctx, host.Spec{ID: 1, Kind: "counter"}))
		s := c.Host("c").Shard(1)
		must(t, s.TransferLeadership(ctx, c.IDs("a")[0]))
		c.Cut("a", "c")
		c.Cut("c", "a")
		for want := uint64(1); want <= 5; want++ {
			start := time.Now()
			_, err := s.Write(ctx, nil)
			must(t, err)
			got, err := s.Read(ctx, nil)
			must(t, err)
			if took := time.Since(start); binary.BigEndian.Uint64(got) != want || want > 1 && took > 0 {
				t.Fatalf("write %d was read back as %x after %v of simulated time", want, got, took)
			}
			time.Sleep(3 * time.Second)
		}
		if leader := c.Leader(1); leader != "a" {
			t.Errorf("leadership went to %s", leader)
		}
	})
}
