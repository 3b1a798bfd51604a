package mesh

import (
	"log/slog"
	"maps"
	"sync"
	"time"
)

const (
	throttlePeriod   = 30 * time.Second
	maxThrottledKeys = 1024
)

// A throttledLog says each thing once in a throttlePeriod, since dials are retried
// for ever. Past maxThrottledKeys things in a period it says no more.
type throttledLog struct {
	logger *slog.Logger

	mu       sync.Mutex
	loggedAt map[[2]string]time.Time
}

func newThrottledLog(logger *slog.Logger) *throttledLog {
	return &throttledLog{logger: logger, loggedAt: map[[2]string]time.Time{}}
}

// warn logs msg unless it was logged lately about the same subject.
func (l *throttledLog) warn(subject, msg string, args ...any) {
	if l.due([2]string{subject, msg}) {
		l.logger.Warn(msg, args...)
	}
}

func (l *throttledLog) due(key [2]string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if at, ok := l.loggedAt[key]; ok && time.Since(at) < throttlePeriod {
		return false
	}
	if len(l.loggedAt) >= maxThrottledKeys {
		maps.DeleteFunc(l.loggedAt, func(_ [2]string, at time.Time) bool { return time.Since(at) >= throttlePeriod })
	}
	if len(l.loggedAt) >= maxThrottledKeys {
		return false
	}
	l.loggedAt[key] = time.Now()
	return true
}
