package redis

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

func TestFailuresSayWhetherTheCommandRanAndInviteNoResend(t *testing.T) {
	for _, cause := range []error{shard.ErrNoLeader, shard.ErrBusy, shard.ErrClosed, context.DeadlineExceeded, ops.ErrOverloaded} {
		if got := errorText(cause); !strings.HasPrefix(got, "ERR not executed") {
			t.Errorf("%v gave %q", cause, got)
		}
		unknown := fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, cause)
		if got := errorText(unknown); !strings.HasPrefix(got, "ERR outcome unknown") || noRoom(unknown) {
			t.Errorf("%v gave %q, and would be retried: %v", unknown, got, noRoom(unknown))
		}
	}
}

func TestManyStarsDoNotMakeMatchingExponential(t *testing.T) {
	pattern, key := strings.Repeat("a*", 100)+"b", strings.Repeat("a", 5000)
	if matches([]byte(pattern), []byte(key)) || !matches([]byte(pattern), []byte(key+"b")) {
		t.Error("wrong match")
	}
}
