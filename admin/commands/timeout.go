package commands

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/client/cmdline"
)

// diagnosisTimeout bounds the look at the shards that explains a failure.
const diagnosisTimeout = time.Second

// explainTimeout adds to the error of a change whose time ran out, as [operator.undecided] does.
// It returns any other error as it is.
func (o operator) explainTimeout(ctx context.Context, err error, ids ...uint64) error {
	if !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return fmt.Errorf("%w; %w", err, o.undecided(ctx, ids))
}

// undecided says that a change may yet happen, and which of its shards, with the directory,
// have no quorum. A host that is short of time cannot always tell that itself.
func (o operator) undecided(ctx context.Context, ids []uint64) error {
	o.timeout = diagnosisTimeout
	s, err := o.survey(context.WithoutCancel(ctx), append([]uint64{uint64(cluster.DirectoryID)}, ids...))
	if err != nil {
		return errors.New("if a host got the request, the change may still take effect")
	}
	var causes reasons
	for i := range s.shards {
		causes.addShard(&s.shards[i], leaderless(&s.shards[i]))
	}
	if len(causes) == 0 {
		return errors.New("the change may still take effect")
	}
	return fmt.Errorf("the change may still take effect once these have a quorum:%v", causes)
}

// withNotes adds the shard's state to the error of a change to it, since that usually explains it.
func (o operator) withNotes(ctx context.Context, id uint64, err error) error {
	if err == nil || errors.Is(err, context.DeadlineExceeded) {
		return o.explainTimeout(ctx, err, id)
	}
	o.timeout = diagnosisTimeout
	if s, _ := o.survey(ctx, []uint64{id}); len(s.shards) == 1 && s.shards[0].notes() != "" {
		return fmt.Errorf("%w (%s)", err, cmdline.Printable(s.shards[0].notes()))
	}
	return err
}
