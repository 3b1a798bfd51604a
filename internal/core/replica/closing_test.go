package replica

import (
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
)

// A slowCloser spends its Close in a function.
type slowCloser struct {
	*markStore
	inClose func()
}

func (s slowCloser) Close() error {
	s.inClose()
	return nil
}

// A manualScheduler leaves it to the test to run a machine.
type manualScheduler struct {
	Scheduler
	accounts Accounts
}

func (s *manualScheduler) Accounts() *Accounts { return &s.accounts }
func (*manualScheduler) Schedule(*Machine)     {}

func TestTheApplyPoolMakesUpForAStateMachineThatHangsAsItIsClosedForSleep(t *testing.T) {
	shared := new(Shared)
	m := newMachine(shared, &manualScheduler{accounts: shared.Accounts()}, 1, 1, codec.ShardSpec{})
	var spares [Pools]int
	m.setState(slowCloser{newMarkStore(), func() {
		for range 2 * raft.ElectionTicks {
			_, spares = shared.Watchdog.Tick()
		}
	}})
	m.reopenable = true
	m.closeWhileAsleep()
	m.run(&Applier{unapplied: shared.Unapplied.Account()})
	if want := [Pools]int{ApplyPool: 1}; spares != want {
		t.Errorf("the pools get %v spare goroutines, want %v", spares, want)
	}
}
