package commands

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/client/cmdline"
	rafthostv1 "github.com/rafthost/raft-host/proto/rafthost/v1"
)

// shownDoubts is how many transactions a command describes in words.
const shownDoubts = 20

// A doubtReport is a transaction whose outcome a shard did not hear from its caller.
type doubtReport struct {
	Transaction string   `json:"transaction"`
	Shard       uint64   `json:"shard"`
	Keys        []string `json:"keys"`
	Seconds     float64  `json:"seconds"`
	Cause       string   `json:"cause"`

	settled, committed bool
}

// doubts returns none if the hosts are of a release that has no transactions across shards.
func (o operator) doubts(ctx context.Context) (blocked, settled []doubtReport) {
	blocked = []doubtReport{}
	_ = o.once(ctx, func(api applicationAPI) error { // the rest of a report does not depend on this
		ctx, cancel := context.WithTimeout(ctx, o.timeout)
		defer cancel()
		res, err := api.ListDoubts(ctx, &rafthostv1.ListDoubtsRequest{})
		for _, d := range res.GetDoubts() {
			r := doubtReport{d.GetTransaction(), d.GetShard(), []string{}, float64(d.GetAgeMillis()) / 1000, d.GetCause(), d.GetSettled(), d.GetCommitted()}
			for _, key := range d.GetKeys() {
				r.Keys = append(r.Keys, strings.ToValidUTF8(string(key), "\uFFFD"))
			}
			if r.settled {
				settled = append(settled, r)
			} else {
				blocked = append(blocked, r)
			}
		}
		return err
	})
	return blocked, settled
}

func printDoubts(w io.Writer, title string, doubts []doubtReport) {
	if len(doubts) > 0 {
		fmt.Fprintf(w, "\n%s:\n", title)
	}
	for _, d := range doubts[:min(len(doubts), shownDoubts)] {
		outcome := fmt.Sprintf("for %.0fs: %s", d.Seconds, cmdline.Printable(d.Cause))
		if d.committed {
			outcome = "is committed"
		} else if d.settled {
			outcome = "is aborted"
		}
		fmt.Fprintf(w, "  shard %d: %.80q in transaction %s %s\n", d.Shard, d.Keys, cmdline.Printable(d.Transaction), outcome)
	}
	if len(doubts) > shownDoubts {
		fmt.Fprintf(w, "  and %d more\n", len(doubts)-shownDoubts)
	}
}

// reportSettling notes which transactions have been settled so far. After a force, the function that
// it returns waits for the others, and says how they ended.
func (o operator) reportSettling(ctx context.Context, w io.Writer) (report func()) {
	_, earlier := o.doubts(ctx)
	return func() {
		waiting, cancel := context.WithTimeout(ctx, o.timeout/2)
		defer cancel()
		blocked, settled := o.doubts(ctx)
		for len(blocked) > 0 && backoff.Sleep(waiting, 200*time.Millisecond) {
			blocked, settled = o.doubts(ctx)
		}
		printDoubts(w, "Transactions that were in doubt", slices.DeleteFunc(settled, func(d doubtReport) bool {
			return slices.ContainsFunc(earlier, func(e doubtReport) bool { return e.Transaction == d.Transaction && e.Shard == d.Shard })
		}))
		printDoubts(w, "Keys that are still blocked", blocked)
	}
}
