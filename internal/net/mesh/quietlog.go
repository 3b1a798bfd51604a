package mesh

import (
	"log/slog"
	"maps"
	"sync"
	"time"
)

const (
	quietPeriod  = 30 * time.Second
	maxQuietKeys = 1024
)

// A quietLog says each thing once in a quietPeriod, since dials are retried
// for ever. Past maxQuietKeys things in a period it says no more.
type quietLog struct {
	logger *slog.Logger

	mu   sync.Mutex
	said map[[2]string]time.Time
}

func newQuietLog(logger *slog.Logger) *quietLog {
	return &quietLog{logger: logger, said: map[[2]string]time.Time{}}
}

// warn logs msg unless it was logged lately about the same subject.
func (l *quietLog) warn(subject, msg string, args ...any) {
	if l.due([2]string{subject, msg}) {
		l.logger.Warn(msg, args...)
	}
}

func (l *quietLog) due(key [2]string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if at, ok := l.said[key]; ok && time.Since(at) < quietPeriod {
		return false
	}
	if len(l.said) >= maxQuietKeys {
		maps.DeleteFunc(l.said, func(_ [2]string, at time.Time) bool { return time.Since(at) >= quietPeriod })
	}
	if len(l.said) >= maxQuietKeys {
		return false
	}
	l.said[key] = time.Now()
	return true
}
