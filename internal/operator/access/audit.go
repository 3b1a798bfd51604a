package access

import (
	"log/slog"
	"strings"
	"sync/atomic"

	"golang.org/x/time/rate"
)

const (
	// Refusals are logged at refusalsPerSecond, after a burst of refusalBurst.
	refusalsPerSecond, refusalBurst = 1, 20
	// maxLoggedBytes bounds each text in the audit log that a client can choose.
	maxLoggedBytes = 1 << 10
)

// An auditLog writes administrative actions and refusals to the host's log.
type auditLog struct {
	log *slog.Logger
	// Callers without a token have a limit of their own, so that they cannot hide
	// what is refused to those with one.
	known, unknown refusalLimit
}

type refusalLimit struct {
	limiter        *rate.Limiter
	total, skipped atomic.Int64
}

func newAuditLog(log *slog.Logger) *auditLog {
	a := &auditLog{log: log}
	a.known.limiter = rate.NewLimiter(refusalsPerSecond, refusalBurst)
	a.unknown.limiter = rate.NewLimiter(refusalsPerSecond, refusalBurst)
	return a
}

// Refusals counts the requests that were refused for want of a valid token, and those
// whose token did not allow them.
func (p *Policy) Refusals() (unknown, known int64) {
	return p.audit.unknown.total.Load(), p.audit.known.total.Load()
}

// LogAction records an administrative action. Call it first, so that one that never ends is recorded too.
func (c Caller) LogAction(action, request string) {
	if a := c.auditLog(); a != nil {
		a.log.Info("audit: action", c.describe(action, "request", clip(request))...)
	}
}

// LogFailure records that an action that was logged has failed.
func (c Caller) LogFailure(action string, err error) {
	if a := c.auditLog(); a != nil {
		a.log.Info("audit: action failed", c.describe(action, "error", clip(err.Error()))...)
	}
}

// LogRefusal counts a request that the caller's token did not allow, and logs it unless there
// have been too many. The next that is logged says how many were not.
func (c Caller) LogRefusal(action string, reason error) {
	a := c.auditLog()
	if a == nil {
		return
	}
	limit := &a.known
	if c.grant == nil {
		limit = &a.unknown
	}
	if limit.total.Add(1); !limit.limiter.Allow() {
		limit.skipped.Add(1)
		return
	}
	a.log.Warn("audit: refused", c.describe(action, "reason", clip(reason.Error()), "skipped", limit.skipped.Swap(0))...)
}

func (c Caller) auditLog() *auditLog {
	if c.policy == nil {
		return nil
	}
	return c.policy.audit
}

func (c Caller) describe(action string, more ...any) []any {
	return append([]any{"action", clip(action), "token", c.Name(), "from", c.from}, more...)
}

func clip(text string) string {
	if len(text) > maxLoggedBytes {
		return strings.ToValidUTF8(text[:maxLoggedBytes], "") + "..."
	}
	return text
}
