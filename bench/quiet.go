package main

import (
	"context"
	"fmt"
	"time"
)

const (
	// quietShare is the share of a core under which hosts count as having finished their work.
	quietShare = 0.25
	// quietWindow is the time over which that share is taken.
	quietWindow = 2 * time.Second
	// lastCollection is the time within which a host collects a large log that has stopped growing.
	lastCollection = 42 * time.Second
	// largeLogGroups is fewer groups than make a log that large.
	largeLogGroups = 10_000
)

// awaitQuiet waits until the hosts in this process have finished what earlier requests left them
// to do, such as elections and collecting the log, and have then stayed quiet for some time. It
// returns when that time began. What they use from then on is measured afresh.
func awaitQuiet(ctx context.Context, lasting time.Duration) (since time.Time, err error) {
	since = time.Now()
	err = until(ctx, time.Millisecond, func() error {
		cpu := cpuTime()
		if err := pause(ctx, quietWindow); err != nil {
			return err
		}
		share := float64(cpuTime()-cpu) / float64(quietWindow)
		if share > quietShare {
			since = time.Now()
		}
		if share > quietShare || time.Since(since) < lasting {
			return fmt.Errorf("the idle hosts do not stay quiet, and now use %s of a core", percent(share))
		}
		return nil
	})
	return since, err
}
