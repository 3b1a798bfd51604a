package host

import (
	"fmt"
	"time"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// closeTicks is how long a stopping host waits before it says so, and before it gives
// up on a state machine that is stuck.
const closeTicks = 5 * raft.ElectionTicks

// awaitRelease waits for a stopping host to let go of everything. Go cannot end a call
// that hangs, and that call may yet write to the data directory. So if one does, this
// returns an error, and the release goes on alone with the directory still locked.
func (h *Host) awaitRelease(released <-chan error) error {
	ticker := time.NewTicker(h.heartbeat())
	defer ticker.Stop()
	for ticks := 1; ; ticks++ {
		select {
		case err := <-released:
			return err
		case <-ticker.C:
		}
		hangs := h.engine.HangsWhileStopping()
		if ticks >= closeTicks && len(hangs) > 0 {
			err := fmt.Errorf("shard %d: %w in %s, and the data directory stays locked until that call returns",
				hangs[0].Shard, shard.ErrStuck, hangs[0].Method)
			h.config.Logger.Error("the host cannot finish closing", "error", err, "stuck_calls", len(hangs))
			return err
		}
		if ticks == closeTicks {
			h.config.Logger.Warn("the host is still closing, and waits for a state machine, a call's handler or the disk")
		}
	}
}
