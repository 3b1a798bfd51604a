package insight

import (
	"fmt"
	"time"
)

// A History is the cluster's last minutes, second by second.
type History struct {
	// Start is when the first of the seconds began.
	Start   time.Time `json:"start"`
	Seconds []Second  `json:"seconds"`
	// Missing names the hosts whose part could not be had.
	Missing []string `json:"missing"`
}

// A Second counts every read and write that ended in it, on any host.
type Second struct {
	Requests int64         `json:"requests,omitempty"`
	P50      time.Duration `json:"p50,omitempty"`
	P99      time.Duration `json:"p99,omitempty"`
	// Elections counts those that were won, and Moves the changes of members that began.
	Elections int64 `json:"elections,omitempty"`
	Moves     int64 `json:"moves,omitempty"`
}

// ParseSince reads how far back to look: a length of time such as 5m, or a time in the past
// as in RFC 3339.
func ParseSince(text string, now time.Time) (time.Time, error) {
	if d, err := time.ParseDuration(text); err == nil && d > 0 {
		return now.Add(-d), nil
	}
	if t, err := time.Parse(time.RFC3339, text); err == nil && t.Before(now) {
		return t, nil
	}
	return time.Time{}, fmt.Errorf("%.40q is neither a positive length of time, such as 5m, nor a time in the past, such as 2006-01-02T15:04:05Z", text)
}
