"""Made-up FHIR resources, and what is read from them."""

import json

LOINC, SNOMED = "http://loinc.org", "http://snomed.info/sct"
ICD_10, ICD_9 = "http://hl7.org/fhir/sid/icd-10-cm", "http://hl7.org/fhir/sid/icd-9-cm"


def patient(name="p", *links, **more):
    linked = [{"type": kind, "other": {"reference": f"Patient/{other}"}} for kind, other in links]
    return {"resourceType": "Patient", "id": name, "gender": "female", "birthDate": "1958-07-20", "link": linked} | more


def about(kind, who="p", **more):
    return {"resourceType": kind, "subject": {"reference": f"Patient/{who}"}} | more


def result(code, value, unit=None, day="2023-03-10", *, system=LOINC, comparator=None, **more):
    quantity = {key: each for key, each in {"value": value, "code": unit, "comparator": comparator}.items() if each}
    coding = {"coding": [{"system": system, "code": code}]}
    return about("Observation", **{"code": coding, "effectiveDateTime": day, "valueQuantity": quantity} | more)


def diagnosis(system, code, name=None, **more):
    coding = {"coding": [{"system": system, "code": code, "display": name}]}
    return about("Condition", **{"code": coding, "onsetDateTime": "2015-02-02"} | more)


def write_ndjson(path, resources):
    path.write_text("".join(f"{json.dumps(each)}\n" for each in resources))
    return path
