package main

import (
	"context"
	"fmt"
	"time"
)

// quietShare is the share of a core under which hosts count as having finished their work.
const quietShare = 0.25

// awaitQuiet waits until the hosts in this process have finished what earlier requests left
// them to do, such as elections and collecting the log, and returns how long that took.
// What they use from then on is measured afresh.
func awaitQuiet(ctx context.Context) (time.Duration, error) {
	const window = 2 * time.Second
	began := time.Now()
	var took time.Duration
	err := until(ctx, time.Millisecond, func() error {
		cpu := cpuTime()
		took = time.Since(began)
		if err := pause(ctx, window); err != nil {
			return err
		}
		if share := float64(cpuTime()-cpu) / float64(window); share > quietShare {
			return fmt.Errorf("the idle hosts still use %s of a core", percent(share))
		}
		return nil
	})
	return took, err
}
