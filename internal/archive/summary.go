package archive

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
)

// summaryFormat is the version of a summary's JSON, which docs/formats.md describes.
// Clients send that JSON, so every later release must read it.
const summaryFormat = 1

type summaryVersion struct {
	Format int `json:"format"`
}

// Encode returns the summary as ApplicationService/Restore takes it.
func (s *Summary) Encode() ([]byte, error) {
	return json.Marshal(struct {
		summaryVersion
		*Summary
	}{summaryVersion{summaryFormat}, s})
}

// DecodeSummary reads what [Summary.Encode] wrote.
func DecodeSummary(encoded []byte) (*Summary, error) {
	// The version is read alone, since the fields of another format may have other types.
	var v summaryVersion
	if err := json.Unmarshal(encoded, &v); err != nil {
		return nil, fmt.Errorf("it cannot be read: %w", err)
	} else if v.Format != summaryFormat {
		return nil, fmt.Errorf("it has format %d, and this release reads %d", v.Format, summaryFormat)
	}
	s := new(Summary)
	switch err := json.Unmarshal(encoded, s); {
	case err != nil:
		return nil, fmt.Errorf("it cannot be read: %w", err)
	case len(s.Digest) != sha256.Size:
		return nil, fmt.Errorf("its digest has %d bytes, and not %d", len(s.Digest), sha256.Size)
	case !slices.IsSorted(s.Dropped):
		return nil, errors.New("its dropped entries are not in rising order")
	}
	return s, nil
}
